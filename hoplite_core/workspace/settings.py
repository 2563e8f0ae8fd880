"""The schema of hoplite.toml, and functions that read and edit the file while preserving its comments.

docs/configuration.md is generated from the docstrings of the sections and their fields.
"""

import difflib
import re
import tomllib
from datetime import UTC, datetime
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

from hoplite_core.errors import HopliteError, UsageError
from hoplite_core.threats import Norm, Threat, parse_eps
from hoplite_core.utils.filesystem import GROUP_AND_OTHER_MODE, exists, write_atomically
from hoplite_core.utils.http import check_host
from hoplite_core.utils.text import decode_text

MAX_IMAGE_SIZE = 1024
_SECONDS_PER_UNIT = {"h": 3600, "m": 60, "s": 1}
_DURATION_TERM_PATTERN = r"(\d+(?:\.\d+)?)\s*(h|m|s)(?:ours?|in(?:ute)?s?|ec(?:ond)?s?)?\s*"
_BACKSLASH_HINT = "A backslash in double quotes starts an escape: write a path with /, or put it in single quotes."


def parse_duration(value: object, parameter: str = "A duration") -> float:
    """Return the seconds in a duration such as `90s`, `10m` or `1h30m`. A number without a unit is rejected."""
    text = str(value).strip().lower()
    if re.fullmatch(f"(?:{_DURATION_TERM_PATTERN})+", text):
        terms = re.findall(_DURATION_TERM_PATTERN, text)
        seconds = sum(float(count) * _SECONDS_PER_UNIT[unit] for count, unit in terms)
        if seconds >= 1:
            return seconds
    raise UsageError(f"{parameter} must be at least 1s and have a unit, as in 90s, 10m or 1h, got {value!r}.")


def check_hoplite_name(name: str) -> str:
    """Return `name` if it is valid as a directory name, a DVC stage name and an MLflow model name."""
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}", name):
        raise UsageError(f"Invalid hoplite name {name!r}. Use up to 64 letters, digits, - and _, as in road-signs.")
    return name


def _check_cron(expression: str) -> str:
    def build_error(reason: object) -> ValueError:
        return ValueError(f'Invalid cron expression {expression!r}: {reason}. For 02:30 daily, write "30 2 * * *".')

    fields = expression.upper().split()
    if len(fields) != 5:
        raise build_error(f"expected 5 fields, got {len(fields)}")
    # Prefect and cronsim, which `hoplite fleet` uses, interpret these forms differently.
    day_fields = (fields[2], fields[4])
    has_extension = re.search("[LW#]", " ".join(day_fields).replace("WED", ""))
    has_step_with_other_day_field = "*" not in day_fields and "*" in "".join(day_fields)
    if has_extension or has_step_with_other_day_field:
        raise build_error("L, W and # are not supported, nor is a step in one day field while the other is restricted")
    try:
        next(CronSim(expression, datetime.now(UTC)))
    except (CronSimError, StopIteration) as error:
        raise build_error(str(error) or "it never matches") from None
    return expression


def _check_timezone(name: str) -> str:
    try:
        ZoneInfo(name)
    except KeyError, OSError, ValueError:
        raise ValueError(f"Unknown time zone {name!r}. Use an IANA name such as UTC or Europe/Athens.") from None
    return name


def _check_server_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ValueError("The URL must start with http:// or https:// and have a host.")
    if "@" in parts.netloc:  # the URL appears in messages and logs
        raise ValueError("The URL contains a username or password. Set the server's environment variables instead.")
    return url.rstrip("/")


def _check_pixel_range(pixel_range: tuple[float, float]) -> tuple[float, float]:
    if pixel_range[0] >= pixel_range[1]:
        raise ValueError(f"The first value must be below the second, as in [0, 4095], got {list(pixel_range)}.")
    return pixel_range


def _join_defences(value: object) -> object:
    return "+".join(map(str, value)) if isinstance(value, list) else value


_Duration = Annotated[float, BeforeValidator(parse_duration)]
_Cron = Annotated[str, AfterValidator(_check_cron)]
_Fraction = Annotated[float, Field(ge=0, le=1)]
_Port = Annotated[int, Field(ge=1, le=65535)]


class _Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", strict=True, allow_inf_nan=False, serialize_by_alias=True)

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, table: Any) -> Any:
        if not isinstance(table, dict):
            return table
        valid_keys = [field.alias or name for name, field in cls.model_fields.items()]
        for key in table:
            if key not in valid_keys:
                matches = difflib.get_close_matches(key.lower(), valid_keys, n=1)
                hint = f"Did you mean {matches[0]!r}?" if matches else f"Valid keys: {', '.join(valid_keys)}."
                raise ValueError(f"Unknown setting {key!r}. {hint}")
        return table

    @field_validator("*")
    @classmethod
    def _reject_control_characters(cls, value: Any) -> Any:
        r"""Reject a Windows path such as "D:\new\table", which is valid TOML but contains a newline and a tab."""
        for item in value if isinstance(value, list) else [value]:
            if isinstance(item, str) and re.search(r"[\x00-\x1f]", item):
                description = "A URL" if "://" in item else repr(item)  # a URL may contain a secret
                raise ValueError(f"{description} has a control character. {_BACKSLASH_HINT}")
        return value


class BucketSettings(_Section):
    """The store to which packages are [published](distribute.md). Credentials come from the usual AWS sources."""

    url: str = Field(default="bucket", min_length=1)
    """A directory, or `s3://BUCKET/PREFIX` on any S3-compatible store."""
    endpoint_url: str | None = None
    """The S3 endpoint, for a store other than Amazon's."""
    region: str | None = None
    """The S3 region. Set it on Amazon S3."""


class RemoteSettings(BucketSettings):
    """The optional DVC remote to which each run [pushes its dataset](prepare-data.md). Consumers must not read it."""

    url: str = Field(min_length=1)
    """A directory, or `s3://BUCKET/PREFIX`."""


class GpuSettings(_Section):
    """The fraction of a GPU that each Ray task requests, from 0 to 1.

    The default is one GPU if a running node has any. Set these for a cluster whose GPU nodes start on demand.
    """

    generate: _Fraction | None = None
    """For generating adversarial examples."""
    train: _Fraction | None = None
    """For each training worker."""
    evaluate: _Fraction | None = None
    """For evaluation, probing and export."""


class RaySettings(_Section):
    """The [Ray cluster](deploy.md)."""

    address: str | None = None
    """`HOST:PORT` of an existing cluster. By default Hoplite starts a local one."""
    gpus: GpuSettings = GpuSettings()
    parallel: int | None = Field(default=None, ge=1, le=256)
    """How many hoplites run concurrently, up to 256. By default one for each GPU, or else for each node; at least 4
    if `address` and `gpus.train` are set."""
    scheduling_timeout_s: Annotated[_Duration, Field(alias="patience")] = 900
    """How long a task may wait for a worker. Time queued behind the cycle's own tasks does not count."""


class ServerSettings(_Section):
    """An [existing server](deploy.md) to use instead of the embedded one."""

    url: Annotated[str, AfterValidator(_check_server_url)] | None = None
    """Its URL, without credentials."""


class UpSettings(_Section):
    """The addresses of the servers that [`hoplite up`](operate.md) starts."""

    host: Annotated[str, AfterValidator(check_host)] = "127.0.0.1"
    """The IP address to listen on. `--host` overrides it."""
    prefect_port: _Port = 4200
    """The port of Prefect's UI and API."""
    mlflow_port: _Port = 5000
    """The port of MLflow's read-only UI."""
    metrics_port: _Port = 9464
    """The port of the Prometheus metrics."""


class ScheduleSettings(_Section):
    """The [schedule](operate.md) that `hoplite up` runs."""

    name: str | None = Field(default=None, pattern=r"^[\w-]{1,64}$")
    """The name of the Prefect deployments. By default `nightly`, with a workspace suffix on an external server."""
    cron: _Cron = "0 2 * * *"
    """When the cycle runs: five fields, without `L`, `W` or `#`."""
    heartbeat: _Cron = "0 15 * * *"
    """When the heartbeat runs."""
    timezone: Annotated[str, AfterValidator(_check_timezone)] = "UTC"
    """The IANA time zone of both cron expressions."""
    budget: _Duration | None = None
    """The total training time of a cycle, allocated to the hoplites by priority. By default it is unlimited."""
    grace: _Duration = 12 * 3600
    """How long after its scheduled time a cycle may take to reach a hoplite before that hoplite is overdue."""


class AlertSettings(_Section):
    """[Alerts](operate.md) to the provider's operators."""

    urls: list[str] = Field(default=[], repr=False)
    """The apprise URLs to alert. Put those that contain a secret in `HOPLITE_ALERT_URLS`."""
    refusals: int = Field(default=3, ge=1)
    """How many consecutive challengers the gate must refuse to trigger an alert."""


class NotificationSettings(_Section):
    """[Notifications](distribute.md) to consumers."""

    mail: str | None = Field(default=None, repr=False)
    """The apprise URL of the mail server. `HOPLITE_MAIL_URL` overrides it."""


class RetentionSettings(_Section):
    """How much [pruning](operate.md) retains, in addition to everything that a live release needs."""

    releases: int = Field(default=3, ge=1)
    """The number of most recent releases of each hoplite."""
    runs: int = Field(default=7, ge=1)
    """The number of most recent runs of each hoplite."""
    logs: int = Field(default=14, ge=1)
    """The number of most recent cycle logs."""


class GateSettings(_Section):
    """The regression tolerances of [the gate](gate.md), as absolute differences in accuracy."""

    tolerance: float = Field(default=0.02, ge=0, lt=1)
    """How far a challenger may fall below the best release, in clean accuracy or under any one threat."""
    new_threat_tolerance: _Fraction = 0.05
    """The same, relative to a release that was not trained for one of the current threats."""


class MinimumAccuracySettings(_Section):
    """The minimum accuracies that [the gate](gate.md) requires of a release, from 0 to 1."""

    clean: _Fraction = 0
    """The minimum clean accuracy."""
    robust: _Fraction = 0
    """The minimum robust accuracy."""


class ThreatSettings(_Section):
    """One or more [threat models](evaluation.md). An image is robust only if it is robust under all of them."""

    norm: Annotated[Norm, BeforeValidator(lambda norm: str(norm).lower())] = "linf"
    """`linf`, `l2`, `l1`, `l0`, `patch` or `spatial`."""
    eps: Annotated[float, BeforeValidator(parse_eps)]
    """The perturbation bound for pixels in [0, 1]: a number, or a fraction such as `"8/255"`."""

    @model_validator(mode="after")
    def _check_eps(self) -> Self:
        self.to_threat()
        return self

    def to_threat(self) -> Threat:
        return Threat(self.norm, self.eps)


class HopliteSettings(_Section):
    """One hoplite. `hoplite add` writes this section."""

    sources: list[Annotated[str, Field(min_length=1)]] = Field(min_length=1)
    """The [sources](prepare-data.md) of labelled images, which are read as one dataset."""
    threats: list[ThreatSettings] = Field(min_length=1)
    budget: _Duration = 600
    """The wall time for [training](train.md) in each run, with model selection and validation. Other stages take
    additional time."""
    steps: int | None = Field(default=None, ge=1)
    """A number of optimizer steps to use instead of `budget`. It makes a CPU run reproducible."""
    workers: int = Field(default=1, ge=1)
    """The number of data-parallel training workers: GPUs, or CPU workers if there is no GPU."""
    # Parsing this imports torch, so only the commands that train validate it.
    defences: Annotated[str, BeforeValidator(_join_defences)] = "auto"
    """`auto`, or [defences](defences.md) joined by `+`, as in `"adversarial-training+jpeg:quality=60"`."""
    false_positive_rate: float = Field(default=0.01, ge=0.0001, le=0.2)
    """The fraction of clean images that the detectors may flag, from 0.0001 to 0.2."""
    ema: bool = True
    """Release an exponential moving average of the weights, over about the last 5% of the run."""
    awp: bool = False
    """Use adversarial weight perturbation. It doubles the cost of a step."""
    mirror: bool | None = None
    """Whether a horizontal flip preserves the class. By default it is inferred from the data."""
    size: int | None = Field(default=None, ge=8, le=MAX_IMAGE_SIZE)
    """The side length to which images are resized, from 8 to 1,024. By default it is inferred from the data, and the
    first release pins it."""
    channels: Literal[1, 3] | None = None
    """1 or 3. The default is determined as for `size`."""
    pixel_range: Annotated[tuple[float, float], Field(strict=False), AfterValidator(_check_pixel_range)] | None = None
    """The sample values of black and white in images of over 8 bits, as in `[0, 4095]`. The default is determined as
    for `size`."""
    example_attacks: list[str] = Field(default=["pgd"], min_length=1)
    """The [attacks](attacks.md) that generate training examples, in rotation. `pgd` covers any threat that none of
    them supports, and plug-in attacks are always included."""
    evaluation_images: int = Field(default=1000, ge=1)
    """The maximum number of test images, and of gate images, to attack. They are a stratified sample, and
    the gate's include every class."""
    evaluation_budget: _Duration | None = None
    """The wall time for [evaluation](evaluation.md) in each run. Fewer images are attacked to fit it, and the attacks
    stay the same. By default it is a third of `budget`, and at least 2 minutes."""
    seed: int = Field(default=0, ge=0, lt=2**31)
    """The base seed. Each run adds the number of earlier runs that finished or failed."""
    pretrained_directory: Annotated[str | None, Field(alias="given", min_length=1)] = None
    """The directory in which `add --from` stored the pretrained model. It excludes `size` and `channels`."""
    max_clean_drop: float = Field(default=0.15, gt=0, le=1)
    """The clean accuracy that [fine-tuning](train.md#clean-accuracy) may give up against the pretrained model, as a
    fraction: 0.15 is 15 points. Training lowers its eps to stay within it."""
    floors: MinimumAccuracySettings = MinimumAccuracySettings()
    approval: bool = False
    """Hold every release until `hoplite approve`."""
    listed: bool = False
    """Publish the champion's name, classes and accuracies in the public catalogue."""

    @model_validator(mode="after")
    def _check_input_shape(self) -> Self:
        if self.pretrained_directory and (self.size or self.channels):
            raise ValueError(
                f"The pretrained model in given={self.pretrained_directory!r} has a fixed input shape. "
                "Remove `size` and `channels`."
            )
        return self


class Settings(_Section):
    """The top level of the file."""

    format: Literal[1] = 1
    """The version of the file format."""
    bucket: BucketSettings = BucketSettings()
    data_remote: RemoteSettings | None = None
    ray: RaySettings = RaySettings()
    prefect: ServerSettings = ServerSettings()
    mlflow: ServerSettings = ServerSettings()
    up: UpSettings = UpSettings()
    schedule: ScheduleSettings = ScheduleSettings()
    alerts: AlertSettings = AlertSettings()
    notices: NotificationSettings = NotificationSettings()
    keep: RetentionSettings = RetentionSettings()
    gate: GateSettings = GateSettings()
    hoplites: dict[Annotated[str, AfterValidator(check_hoplite_name)], HopliteSettings] = {}

    @model_validator(mode="after")
    def _reject_case_duplicates(self) -> Self:
        names_by_lowercase: dict[str, str] = {}
        for name in self.hoplites:
            first_name = names_by_lowercase.setdefault(name.lower(), name)
            if first_name != name:
                raise ValueError(
                    f"The hoplites {first_name!r} and {name!r} differ only in case, so they would share a directory "
                    "on a case-insensitive file system. Rename one."
                )
        return self


def read_settings(path: Path) -> Settings:
    """Read and validate `path`. If it does not exist, return the defaults, which have no hoplites."""
    return _parse_settings(_read_text(path), path)


def read_alert_settings(path: Path) -> AlertSettings:
    """Read only the `alerts` section, so that an error in another section can be reported in an alert."""
    try:
        return AlertSettings.model_validate(tomllib.loads(_read_text(path)).get("alerts", {}))
    except HopliteError, OSError, ValueError:
        return AlertSettings()


def add_hoplite(path: Path, name: str, section: dict[str, object]) -> None:
    """Append `section` as `[hoplites.NAME]`. If `path` does not exist, create it from the commented template."""
    import tomlkit  # in the provider extra

    _write_settings(path, _read_text(path).rstrip() + "\n\n" + tomlkit.dumps({"hoplites": {name: section}}))


def remove_hoplite(path: Path, name: str) -> None:
    """Delete the section `[hoplites.NAME]`, if it exists."""
    import tomlkit  # in the provider extra

    document: Any = tomlkit.parse(_read_text(path))
    if name in document.get("hoplites", ()):
        del document["hoplites"][name]
        _write_settings(path, tomlkit.dumps(document))


def _write_settings(path: Path, text: str) -> None:
    """Validate and write `text`. The file may contain secrets, so it is private unless its owner has shared it."""
    _parse_settings(text, path)
    is_shared = exists(path) and path.stat().st_mode & GROUP_AND_OTHER_MODE
    write_atomically(path, text.encode(), private=not is_shared)


def _read_text(path: Path) -> str:
    source = path if exists(path) else files("hoplite_core") / "hoplite.toml"
    return decode_text(source.read_bytes(), path)


def _parse_settings(text: str, path: Path) -> Settings:
    try:
        return Settings.model_validate(tomllib.loads(text))
    except tomllib.TOMLDecodeError as error:
        raise HopliteError(
            f'{path} is not valid TOML: {error}. Put values such as "8/255" and "10m" in straight quotes. '
            f"{_BACKSLASH_HINT}"
        ) from None
    except ValidationError as error:
        first_error = error.errors()[0]
        location = ".".join(str(part) for part in first_error["loc"] if part != "[key]") or "the top level"
        message = first_error["msg"].removeprefix("Value error, ")
        if not message.endswith((".", "?")):
            message += "."
        raise HopliteError(f"{path}, at {location}: {message}") from None
