"""The audit report, and the templates and charts that all pages share."""

import csv
import hashlib
import json
import re
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

import hoplite
import hoplite_core.reports
from hoplite_core.defences.registry import BUILTIN_DEFENCES
from hoplite_core.evaluation.result import EvaluationResult, ShardResult
from hoplite_core.reports import gallery, render
from hoplite_core.reports.render import encode_data_url, render_page
from hoplite_core.threats import Threat
from tests.support.pages import ParsedPage
from tests.support.paths import REPOSITORY_ROOT

UNSAFE_NAMES = ['<script>alert("x")</script>', "=1+1", "{{ 7 * 7 }} &amp;"]


class ChannelMeanModel(torch.nn.Module):
    def forward(self, images):
        return images.mean((2, 3))


def test_write_report_is_consistent_and_escapes_class_names(tmp_path):
    # The channel of the true class exceeds the others by this margin. An attack closes twice eps of it, which is 0.2.
    margins = np.repeat([0.5, 0.1, -0.1], [6, 3, 3])
    labels = np.arange(12) % 3
    colors = (0.3 + np.eye(3)[labels] * margins[:, None]).astype(np.float32)
    images = colors[..., None, None] * np.ones((4, 4), np.float32)
    result = hoplite.audit(ChannelMeanModel(), images, labels, 0.1, classes=UNSAFE_NAMES, curve=True)

    page = ParsedPage(result.write_report(tmp_path).read_bytes())
    # Three pairs of duplicates and six single images have an effective sample size of 12**2 / (3 * 2**2 + 6) = 8.
    assert "Robust accuracy 50.0% 21.5 to 78.5%" in page.text
    assert "9 are classified correctly, and 6 remain" in page.text
    for name in UNSAFE_NAMES:
        assert f"{name} 4 75.0% 50.0%" in page.text
        assert f"{name} is classified as" in page.text
    untested_section = page.text.partition("What was not tested")[2]
    assert "L2:" in untested_section
    assert "Linf:" not in untested_section
    assert "script" not in page.tags
    assert [url.partition(";")[0] for url in page.urls] == ["data:image/png"] * 9

    report = json.loads((tmp_path / "report.json").read_bytes())
    table = (tmp_path / "images.csv").read_bytes()
    assert report["robust_accuracy"] == 0.5
    assert report["hashes"]["images.csv"] == hashlib.sha256(table).hexdigest()
    rows = list(csv.DictReader(table.decode("utf-8-sig").splitlines()))
    assert [row["robust"] for row in rows] == ["yes"] * 6 + ["no"] * 6
    assert rows[1]["label"] == "'=1+1"
    assert rows[1]["sha256"] == hashlib.sha256(images[1].tobytes()).hexdigest()


@pytest.mark.parametrize("for_provider", [True, False])
def test_render_page_accepts_report_of_released_version(for_provider):
    workspace = zipfile.Path(REPOSITORY_ROOT / "tests/formats/1/workspace.zip")
    run_directory = next((workspace / "runs/bars").glob("*/report.json")).parent
    report = json.loads((run_directory / "report.json").read_bytes())
    items = [gallery.GalleryItem(*values) for values in json.loads((run_directory / "gallery.json").read_bytes())]
    page = ParsedPage(render_page("release.html", report=report, gallery=items, for_provider=for_provider))
    assert f"Robust accuracy {report['test']['robust_accuracy']:.1%}" in page.text


def test_defences_template_describes_every_builtin_defence():
    template = Path(hoplite_core.reports.__file__).with_name("templates") / "defences.html"
    described_names = set(re.findall(r'^  "([\w-]+)":', template.read_text(), re.MULTILINE))
    assert described_names == {defence.name for defence in BUILTIN_DEFENCES}


@pytest.mark.parametrize(
    ("x_max", "expected_ticks"), [(1, "0 0.2 0.4 0.6 0.8 1"), (80, "0 20 40 60 80"), (12_345, "0 5,000 10,000")]
)
def test_compute_chart_layout_fills_plot_area_with_round_ticks(x_max, expected_ticks):
    layout = render.compute_chart_layout([render.ChartLine("", [(0, 1), (x_max, 0)])])
    assert layout.lines[0].points == [(render.PLOT_LEFT, render.PLOT_TOP), (render.PLOT_RIGHT, render.PLOT_BOTTOM)]
    assert " ".join(label for _, label in layout.x_ticks) == expected_ticks


def test_build_gallery_stratifies_by_class_and_magnifies_perturbation():
    labels = np.repeat([0, 1, 2], [20, 1, 2])
    images = np.full((23, 1, 2, 1), 0.4, np.float32)
    adv_images = images + np.array([[0.1], [-0.1]], np.float32)
    result = EvaluationResult(labels, labels, {Threat("linf", 0.1): np.array(["pgd"] * 22 + [""])})
    items = gallery.build_gallery(images, ShardResult(result, adv_images), lambda batch: np.eye(4)[[3] * len(batch)])
    assert sorted(item.label for item in items[:3]) == [0, 1, 2]
    assert [item.label for item in items[3:]] == [0] * 6
    assert items[0].perturbation_url == encode_data_url(np.uint8([[[255], [0]]]))
    assert items[0].magnification == pytest.approx(5)


def test_gallery_item_preserves_stored_field_order():
    expected = ("label", "prediction", "clean_url", "perturbation_url", "adversarial_url", "magnification")
    assert gallery.GalleryItem._fields == expected
