"""Downloading timm's published weights from the Hugging Face hub, at a known revision."""

from pathlib import Path

import timm
from huggingface_hub import constants, get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache

from hoplite_core.audit.backbones import BACKBONES
from hoplite_core.audit.loaded_model import wrap_model_errors
from hoplite_core.audit.warning_collector import logger

_WEIGHTS_FILENAME = "model.safetensors"
_PINNED_REVISIONS = {f"timm/{backbone.name}": backbone.revision for backbone in BACKBONES}


def fetch_timm_weights(name: str) -> str | None:
    """Download the weights of the timm model `name`, unless they are in the hub's cache, which needs no connection.

    Returns:
        timm's `hf_hub_id` for those weights, "REPOSITORY@COMMIT". None if they are not in timm's standard location, in
        which case timm fetches them.

    Raises:
        HopliteError: The weights are not cached, and cannot be downloaded.
    """
    config = timm.get_pretrained_cfg(name)
    if config is None:
        return None
    repository = config.hf_hub_id or ""
    licence = config.license or "unknown"
    if not repository.startswith("timm/") or config.hf_hub_filename:
        if config.has_weights:
            logger.info(f"Downloading {repository or config.url} (licence {licence}), unless it is cached...")
        return None
    revision = _PINNED_REVISIONS.get(repository)
    path = try_to_load_from_cache(repository, _WEIGHTS_FILENAME, revision=revision)
    if not isinstance(path, str):
        hint = f"Check the connection and HF_HUB_OFFLINE, or copy the model into {constants.HF_HUB_CACHE}."
        with wrap_model_errors(f"{repository} is not cached and cannot be downloaded", hint):
            # Without a connection this request fails at once, whereas `hf_hub_download` retries with backoff.
            url = hf_hub_url(repository, _WEIGHTS_FILENAME, revision=revision)
            size_bytes = get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT).size
            size = f"{size_bytes / 1e6:.0f} MB" if size_bytes else "size unknown"
            logger.info(f"Downloading {repository} ({size}, licence {licence})...")
            path = hf_hub_download(repository, _WEIGHTS_FILENAME, revision=revision)
    return f"{repository}@{Path(path).parent.name}"  # the cache's layout is snapshots/COMMIT/FILENAME
