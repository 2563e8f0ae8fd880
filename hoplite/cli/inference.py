"""The consumer's commands for inference: `predict` and `serve`."""

import json
import logging
import os
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import click

from hoplite.cli.common import (
    escape_control_characters,
    json_option,
    print_json,
    print_table,
    show_update_warnings,
    workspace_option,
)
from hoplite_core.errors import UsageError

if TYPE_CHECKING:
    from hoplite_core.delivery.inference.model import Prediction
    from hoplite_core.delivery.inference.session import Device

_TOKEN_BYTES = 24
_SUSPICIOUS_CELLS = {True: "yes", False: "no", None: None}
_EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_allow_withdrawn_option = click.option(
    "--allow-withdrawn", is_flag=True, help="Use a withdrawn release if no other is installed."
)
_device_option = click.option(
    "--device",
    type=click.Choice(["auto", "cpu", "gpu"]),
    default="auto",
    show_default=True,
    help="Where the model runs. auto selects a GPU if onnxruntime has one.",
)


@click.command()
@click.argument("name")
@click.argument("images", metavar="IMAGE...", nargs=-1, required=True, type=click.Path())
@_allow_withdrawn_option
@_device_option
@workspace_option
@json_option
def predict(
    name: str,
    images: tuple[str, ...],
    allow_withdrawn: bool,
    device: Device,
    workspace_directory: Path | None,
    as_json: bool,
) -> None:
    """Classify image files with an installed hoplite. This works offline."""
    from hoplite_core.delivery.client.store import ClientStore
    from hoplite_core.delivery.inference.session import SessionConfig

    store = ClientStore.resolve(workspace_directory)
    with show_update_warnings():
        model = store.load_model(name, allow_withdrawn=allow_withdrawn, config=SessionConfig(device))
    results = zip(images, model.predict(images), strict=True)
    if as_json:
        predictions = [_serialize_prediction(path, prediction) for path, prediction in results]
        print_json({"name": name, "release": model.manifest.release, "predictions": predictions})
    else:
        rows = (
            [path, prediction.label, f"{prediction.confidence:.1%}", _SUSPICIOUS_CELLS[prediction.suspicious]]
            for path, prediction in results
        )
        print_table(["Image", "Label", "Confidence", "Suspicious"], rows)


@click.command()
@click.argument("names", metavar="[NAME]...", nargs=-1)
@click.option(
    "--host",
    default="127.0.0.1",
    show_default=True,
    help="The address to listen on. Any but loopback requires a token.",
)
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=8000,
    show_default=True,
    help="The port to listen on. 0 selects a free one.",
)
@click.option(
    "--token-file", type=_EXISTING_FILE, help="A file with the token that clients must send.  [default: $HOPLITE_TOKEN]"
)
@click.option(
    "--certificate", type=_EXISTING_FILE, help="Serve HTTPS, with the chain and the private key in this PEM file."
)
@click.option(
    "--withhold-scores",
    is_flag=True,
    envvar="HOPLITE_WITHHOLD_SCORES",
    show_envvar=True,
    help="Respond with only labels and flags. Scores help query-based attacks.",
)
@click.option("--check-every", default="15m", show_default=True, help="How often to pull updates, or `never`.")
@_allow_withdrawn_option
@_device_option
@click.option("--threads", type=click.IntRange(min=1), help="CPU threads for each request.  [default: one per core]")
@click.option(
    "--as-child",
    is_flag=True,
    help="Run as a child process: print a new token in JSON, and exit when stdin has input or is closed.",
)
@workspace_option
@json_option
def serve(
    names: tuple[str, ...],
    host: str,
    port: int,
    token_file: Path | None,
    certificate: Path | None,
    withhold_scores: bool,
    check_every: str,
    allow_withdrawn: bool,
    device: Device,
    threads: int | None,
    as_child: bool,
    workspace_directory: Path | None,
    as_json: bool,
) -> None:
    """Serve the named hoplites, or all licensed ones, over the Open Inference Protocol, and keep them updated."""
    from hoplite.server.app import TOKEN_VARIABLE
    from hoplite.server.runner import ServerConfig, run_server
    from hoplite_core.delivery.client.store import ClientStore
    from hoplite_core.utils.http import check_host, check_secret
    from hoplite_core.workspace.settings import parse_duration

    if as_child:
        token = secrets.token_hex(_TOKEN_BYTES)
    elif token_file:
        token = _read_token(token_file)
    else:
        token = os.environ.get(TOKEN_VARIABLE, "").strip()
    host = check_host(host)
    check_secret(host, token, "token", "The token" if token and token_file else TOKEN_VARIABLE)
    config = ServerConfig(
        names=names,
        host=host,
        port=port,
        token=token,
        certificate=certificate,
        include_scores=not withhold_scores,
        pull_interval_s=None if check_every == "never" else parse_duration(check_every, "--check-every"),
        allow_withdrawn=allow_withdrawn,
        device=device,
        threads=threads,
        as_child=as_child,
    )

    def print_startup_info(url: str, releases: Mapping[str, int]) -> None:
        info: dict[str, object] = {"url": url, "hoplites": releases}
        if as_child:
            info["token"] = token
        # The Java and R clients wait for one line that starts with {"url".
        click.echo(json.dumps(info) if as_json or as_child else f"Listening at {url}")

    _configure_server_logging()
    with show_update_warnings():
        run_server(ClientStore.resolve(workspace_directory), config, on_ready=print_startup_info)


def _serialize_prediction(path: str, prediction: Prediction) -> dict[str, object]:
    return {
        "path": path,
        "label": prediction.label,
        "confidence": prediction.confidence,
        "suspicious": prediction.suspicious,
        "suspicion": prediction.suspicion,
    }


def _read_token(path: Path) -> str:
    from hoplite_core.utils.text import decode_unicode  # `predict` does not need it

    token = decode_unicode(path.read_bytes(), path).strip()
    if not token:
        raise UsageError(f"--token-file={path} is empty. Write the token to that file.")
    return token


def _configure_server_logging() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_EscapingFormatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    server_logger = logging.getLogger("hoplite.server")
    server_logger.addHandler(handler)
    server_logger.setLevel(logging.INFO)


class _EscapingFormatter(logging.Formatter):
    """Escapes control characters, because messages contain names that come from the provider."""

    def format(self, record: logging.LogRecord) -> str:
        return escape_control_characters(super().format(record))


COMMANDS: list[click.Command] = [predict, serve]
