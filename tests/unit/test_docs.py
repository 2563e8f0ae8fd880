"""The manual's links resolve, and its generated pages are current."""

import re

import pytest

from scripts.generate_reference import DOCS_DIRECTORY, RENDERERS_BY_PAGE, render_page
from tests.support.paths import REPOSITORY_ROOT

PAGES = [*sorted(REPOSITORY_ROOT.glob("*.md")), *sorted(DOCS_DIRECTORY.glob("*.md"))]


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve_to_file_and_heading(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            assert anchor in list_anchors(target), f"{path}#{anchor}"


@pytest.mark.parametrize("page", RENDERERS_BY_PAGE)
def test_generated_page_matches_source(page):
    assert (DOCS_DIRECTORY / page).read_text() == render_page(page), "Run `make docs`."


def test_readme_links_to_every_page():
    readme = (REPOSITORY_ROOT / "README.md").read_text()
    assert [page.name for page in DOCS_DIRECTORY.glob("*.md") if f"(docs/{page.name}" not in readme] == []
