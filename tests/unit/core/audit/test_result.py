"""The keys in an audit's output, which are part of the public interface."""

import json

import hoplite
from tests.support.audit import EPS, LABELS, PGD_ONLY, build_channel_mean_model, make_color_images


def test_write_report_preserves_stored_keys(tmp_path):
    result = hoplite.audit(
        build_channel_mean_model(), make_color_images(), LABELS, EPS, save=tmp_path / "saved", **PGD_ONLY
    )
    result.write_report(tmp_path, fail_under=0.5)

    report = json.loads((tmp_path / "report.json").read_bytes())
    assert report.keys() - result.score.summary().keys() == {
        *("settings", "inconclusive_reasons", "fail_under", "verdict", "passed", "saved"),
        *("model", "class_names", "hashes", "versions", "command"),
    }
    assert report["settings"].keys() >= {"release", "framing", "mean", "std", "channel_order", "seed", "device"}
    assert list(report["settings"]["shape"]) == ["channels", "height", "width"]
    assert list(report["saved"]) == ["folder", "images", "unstorable"]

    header = (tmp_path / "images.csv").read_text(encoding="utf-8-sig").splitlines()[0]
    assert header == "image,path,sha256,label,prediction,robust,broken under Linf 8/255 by"
    examples = json.loads((tmp_path / "saved/examples.json").read_bytes())
    assert list(examples[0]) == ["file", "image", "path", "label", "prediction", "threat"]
