"""`--from auto` on miniature ConvNeXts, which a temporary hub cache holds under the backbones' names and revisions."""

import io
import logging
from functools import partial
from http.server import BaseHTTPRequestHandler
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from huggingface_hub import constants
from PIL import Image

from hoplite_core.audit import backbone_selection
from hoplite_core.audit.backbones import BACKBONES
from hoplite_core.audit.loaders.hub import fetch_timm_weights
from hoplite_core.defences.registry import DEFAULT_DEFENCES
from hoplite_core.errors import HopliteError
from hoplite_core.lifecycle.changes import format_release_notes
from hoplite_core.models.pretrained import PretrainedModelInfo
from hoplite_core.threats import Threat
from hoplite_core.workspace.layout import Workspace
from tests.support.datasets import write_source
from tests.support.delivery import reserve_refusing_endpoint, run_cli, serve_http

ATTO, FEMTO, TINY = BACKBONES


@pytest.fixture
def cache_backbone(tmp_path, monkeypatch):
    """A function that adds a backbone to the hub's cache, which is empty at first. The hub is offline."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(timm, "create_model", partial(timm.create_model, depths=(0, 0, 0, 1), dims=(8, 8, 8, 8)))

    def cache_backbone(backbone):
        directory = tmp_path / "hub" / f"models--timm--{backbone.name}" / "snapshots" / backbone.revision
        directory.mkdir(parents=True)
        safetensors.torch.save_file(timm.create_model(backbone.name).state_dict(), directory / "model.safetensors")

    return cache_backbone


@pytest.fixture
def source(tmp_path):
    """Dark and bright 128x64 images of 16-bit gray, an unreadable file, and a test split of portrait images."""
    rng = np.random.default_rng(0)
    files = {"train/dark/corrupt.png": b"corrupt"}
    for split, shape in {"train": (64, 128), "test": (128, 64)}.items():
        for index in range(12):
            label, low = ("bright", 3000) if index % 2 else ("dark", 0)
            buffer = io.BytesIO()
            Image.fromarray(rng.integers(low, low + 1000, shape, np.uint16)).save(buffer, "PNG")
            files[f"{split}/{label}/{index}.png"] = buffer.getvalue()
    return str(write_source(tmp_path / "source", files))


def select_backbone(source, side=None):
    return backbone_selection.select_backbone([source], [Threat("linf", 4 / 255)], DEFAULT_DEFENCES, 600, side)


def set_hub_endpoint(monkeypatch, url):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")


def test_add_from_auto_records_cached_backbone_and_credits_it(cache_backbone, source, tmp_path):
    cache_backbone(FEMTO)
    workspace = Workspace(tmp_path / "workspace")
    result = run_cli(
        "add", "scans", source, "--from", "auto", "--budget", "1s", "--workspace", workspace.root, "--json"
    )
    given = result.json["given"]
    assert given["origin"] == {"repository": f"timm/{FEMTO.name}", "revision": FEMTO.revision, "licence": "apache-2.0"}
    assert given["framing"] == {"resize": [64, 128], "crop": None, "interpolation": "bilinear"}
    assert given["shape"] == [3, 64, 128]
    assert given["new_head"]
    assert f"Skipped {ATTO.name}" in result.err

    info = PretrainedModelInfo.read(workspace.get_pretrained_directory("scans"))
    notes = format_release_notes(SimpleNamespace(pretrained=info, champion=None), None, None, None, "first release")
    assert FEMTO.name in notes.splitlines()[1]
    assert "apache-2.0" in notes.splitlines()[1]


def test_select_backbone_probes_feasible_backbones_at_requested_size(cache_backbone, source, monkeypatch, caplog):
    for backbone in BACKBONES:
        cache_backbone(backbone)
    monkeypatch.setattr(backbone_selection, "_measure_image_budget", lambda *_: 10_000)
    with caplog.at_level(logging.INFO, "hoplite.audit"):
        backbone, preprocessing = select_backbone(source, side=40)
    assert backbone == ATTO
    assert preprocessing.resize == (40, 40)
    assert caplog.text.count("at 40x40: linear probe accuracy 100.0% on 12 images") == 2


@pytest.mark.parametrize("is_offline_mode", [True, False])
def test_select_backbone_fails_without_cache_or_connection(cache_backbone, source, monkeypatch, is_offline_mode):
    with reserve_refusing_endpoint() as url:
        set_hub_endpoint(monkeypatch, url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline_mode)
        with pytest.raises(HopliteError, match=f"{ATTO.name} is not cached"):
            select_backbone(source)


def test_fetch_timm_weights_announces_and_downloads_pinned_revision_once(cache_backbone, monkeypatch, caplog):
    content = bytes(2_000_000)
    downloads = []

    class HubHandler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(200)
            self.send_header("X-Repo-Commit", TINY.revision)
            self.send_header("ETag", '"etag"')
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()

        def do_GET(self):
            downloads.append((self.path, caplog.text))
            self.do_HEAD()
            self.wfile.write(content)

    with serve_http(HubHandler) as url, caplog.at_level(logging.INFO, "hoplite.audit"):
        set_hub_endpoint(monkeypatch, url)
        hub_ids = {fetch_timm_weights(TINY.name) for _ in range(2)}
    assert hub_ids == {f"timm/{TINY.name}@{TINY.revision}"}
    ((path, earlier_log),) = downloads
    assert TINY.revision in path
    assert f"{TINY.name} (2 MB, licence apache-2.0)" in earlier_log


def test_predict_leave_one_out_generalizes_without_memorizing():
    generator = torch.Generator().manual_seed(0)
    labels = torch.arange(200) % 4
    noise = torch.randn(200, 300, generator=generator)
    class_means = torch.randn(4, 300, generator=generator)
    assert torch.equal(backbone_selection.predict_leave_one_out(noise + class_means[labels], labels), labels)
    assert (backbone_selection.predict_leave_one_out(noise, labels) == labels).float().mean() < 0.4
