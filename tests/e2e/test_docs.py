"""Tests that execute the code examples in the documentation."""

import re
import subprocess
import sys

import pytest
from PIL import Image

from tests.support.bars import make_bar_dataset
from tests.support.commands import PROVIDER_BIN_DIRECTORY, build_environment
from tests.support.paths import REPOSITORY_ROOT

CLASS_NAMES = ("stop", "yield", "ahead")
NEW_PHOTO_COUNT = 9


def build_script(page):
    """Join the page's code blocks into a shell script, with a short budget. Adjacent Python blocks share a process."""
    blocks = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    templates = {"sh": "{}", "python": "python - <<'END'\n{}END\n"}
    script = "".join(
        templates[language].format(code)
        for language, code in blocks
        if not code.startswith("make ")  # .ci/run runs those
    )
    return re.sub(r"--budget \w+", "--budget 4s", script.replace("END\npython - <<'END'\n", ""))


def run_examples(page_name, directory):
    (directory / ".venv").symlink_to(sys.prefix)
    variables = build_environment(XDG_DATA_HOME=str(directory / "data"))
    variables["PATH"] = f"{PROVIDER_BIN_DIRECTORY}:{variables['PATH']}"
    command = ["bash", "-ec", build_script(REPOSITORY_ROOT / page_name)]
    result = subprocess.run(command, cwd=directory, env=variables, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("page_name", ["README.md", "docs/tutorial.md"])
def test_examples_predict_expected_class(page_name, tmp_path):
    dataset = make_bar_dataset(136)
    for index, (image, label) in enumerate(zip(dataset.images[:-1], dataset.labels[:-1], strict=True)):
        class_directory = tmp_path / ("new-photos" if index < NEW_PHOTO_COUNT else "photos") / CLASS_NAMES[label]
        class_directory.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image[0]).save(class_directory / f"{index}.png")
    Image.fromarray(dataset.images[-1, 0]).save(tmp_path / "stop.png")
    stdout = run_examples(page_name, tmp_path)
    assert re.search(r"stop\.png +stop ", stdout)
    assert re.match(r"stop |\[Prediction\(label='stop'", stdout.splitlines()[-1])


def test_python_quickstart_audits_attacks_and_predicts(tmp_path):
    stdout = run_examples("docs/python-quickstart.md", tmp_path)
    clean_percent, robust_percent = map(int, re.search(r"clean (\d+)%, robust (\d+)%", stdout).groups())
    assert clean_percent > 90
    assert robust_percent < clean_percent
    assert int(re.search(r"attack success rate (\d+)%", stdout)[1]) > 90
    assert re.fullmatch(r"\d [\d.]+", stdout.splitlines()[-1])
