"""Registration of a hoplite: source validation, pretrained model import and the new section of hoplite.toml."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hoplite_core.audit import require_libraries
from hoplite_core.datasets.catalogue import CatalogueEntry
from hoplite_core.datasets.source_summary import SourceSummary, summarize_sources
from hoplite_core.datasets.sources import CATALOGUE_PREFIX, Source, format_source, resolve_sources
from hoplite_core.errors import UsageError
from hoplite_core.images.types import ImageSize
from hoplite_core.lifecycle.overlap import check_name_conflicts, check_ownership
from hoplite_core.threats import Norm, Threat, format_eps, parse_eps
from hoplite_core.utils.filesystem import create_private_directory
from hoplite_core.workspace.layout import Workspace
from hoplite_core.workspace.settings import add_hoplite, check_hoplite_name, parse_duration

if TYPE_CHECKING:
    from hoplite_core.audit.model_import import ImportedModel
    from hoplite_core.defences.base import DefenceSet

STARTER_NAME = "digits"
_STARTER_BUDGET = "1m"
AUTO_MODEL = "auto"
_DEFAULT_THREAT = Threat("linf", 8 / 255)


@dataclass(frozen=True, kw_only=True)
class RegistrationRequest:
    """The arguments of `hoplite add`. `model_options` maps fields of `AuditOptions` to their values, or to None."""

    name: str
    sources: Sequence[str]
    budget: str
    norm: Norm = "linf"
    eps: str | None = None
    size: int | None = None
    defences: str | None = None
    listed: bool = False
    model: str | None = None
    model_options: Mapping[str, Any] = field(default_factory=dict)
    new_head: bool = False


@dataclass(frozen=True, kw_only=True)
class RegistrationResult:
    """The result of `register_hoplite`. `source_summary` is None if the sources have not been downloaded yet."""

    name: str
    threats: Sequence[Threat]
    source_summary: SourceSummary | None
    dataset_credits: Sequence[str]
    imported_model: ImportedModel | None
    lacks_adversarial_training: bool

    @property
    def classes(self) -> Sequence[str]:
        if self.imported_model and self.imported_model.info.classes:
            return self.imported_model.info.classes
        return self.source_summary.classes if self.source_summary else ()

    @property
    def suggested_model(self) -> str | None:
        """The suggested value of `--from` for a photo dataset without `imported_model`, or None otherwise."""
        if not self.imported_model and self.source_summary and self.source_summary.is_photo_dataset:
            return AUTO_MODEL
        return None

    def to_json_dict(self) -> dict[str, object]:
        """Return the output of `hoplite add --json`."""
        document: dict[str, object] = {
            "name": self.name,
            "classes": self.classes or None,
            "images": self.source_summary.image_count if self.source_summary else None,
            "threats": [str(threat) for threat in self.threats],
        }
        if self.imported_model:
            document["given"] = self.imported_model.info.to_json_dict()
            document["warnings"] = self.imported_model.warnings
        document["suggested_model"] = self.suggested_model
        return document


def register_hoplite(workspace: Workspace, request: RegistrationRequest) -> RegistrationResult:
    """Validate `request` and append the hoplite to hoplite.toml. Nothing is written if validation fails.

    Raises:
        HopliteError: An option is invalid, the name is in use, or a source or the model cannot be read.
    """
    check_hoplite_name(request.name)
    parse_duration(request.budget, "--budget")
    sources = resolve_sources(request.sources, Path.cwd())
    threats = _resolve_threats(sources, request)
    defences = None if request.defences is None else _parse_defences(request.defences, threats)
    _check_model_options(request)
    _check_name_unused(workspace, request.name)
    check_ownership(workspace, {request.name: [format_source(source) for source in sources]})
    check_name_conflicts(workspace, request.name, is_new=True)
    source_summary = summarize_sources(request.sources, Path.cwd())

    imported_model = None
    if request.model is not None:
        imported_model = _import_pretrained_model(workspace, request, request.model, threats, defences)
        pretrained_directory = workspace.get_pretrained_directory(request.name)
        create_private_directory(pretrained_directory)
        imported_model.info.write(pretrained_directory, imported_model.weights)
    add_hoplite(workspace.settings_file, request.name, _build_settings_section(workspace, request, sources, threats))
    return RegistrationResult(
        name=request.name,
        threats=threats,
        source_summary=source_summary,
        dataset_credits=[entry.credit for entry in _filter_catalogue_entries(sources)],
        imported_model=imported_model,
        lacks_adversarial_training=bool(defences and not defences.recipe),
    )


def register_starter_hoplite(workspace: Workspace) -> None:
    """Add the `digits` hoplite, which `hoplite run` trains in an empty workspace."""
    request = RegistrationRequest(name=STARTER_NAME, sources=[CATALOGUE_PREFIX + STARTER_NAME], budget=_STARTER_BUDGET)
    check_ownership(workspace, {request.name: request.sources})
    sources = resolve_sources(request.sources, workspace.root)
    section = _build_settings_section(workspace, request, sources, _resolve_threats(sources, request))
    add_hoplite(workspace.settings_file, request.name, section)


def _filter_catalogue_entries(sources: Sequence[Source]) -> list[CatalogueEntry]:
    return [source for source in sources if isinstance(source, CatalogueEntry)]


def _resolve_threats(sources: Sequence[Source], request: RegistrationRequest) -> list[Threat]:
    """Return the threat of `request.norm` and `request.eps` or, without `eps`, the norm's default for `sources`."""
    if request.eps is not None:
        return [Threat(request.norm, parse_eps(request.eps))]
    entries = _filter_catalogue_entries(sources)
    default_threats = entries[0].threats if entries else [_DEFAULT_THREAT]
    if threats := [threat for threat in default_threats if threat.norm == request.norm]:
        return threats
    raise UsageError(f"--norm {request.norm} has no default eps for this dataset. Pass --eps.")


def _parse_defences(specification: str, threats: Sequence[Threat]) -> DefenceSet:
    from hoplite_core.defences.registry import parse_defences  # imports torch

    defences = parse_defences(specification)
    defences.select_training_threats(threats)  # raises if the defences cannot train for these threats
    return defences


def _check_model_options(request: RegistrationRequest) -> None:
    flags = [f"--{name.replace('_', '-')}" for name, value in request.model_options.items() if value is not None]
    if request.model is None:
        if request.new_head:
            flags.append("--new-head")
        if flags:
            raise UsageError(f"{flags[0]} applies to a pretrained model. Pass the model with --from.")
    elif request.model == AUTO_MODEL and flags:
        raise UsageError(
            f"--from auto chooses the weights, the preprocessing and a new head. Omit {', '.join(flags)}, or name a "
            "model with --from."
        )
    elif request.size and (request.model_options.get("resize") or request.model_options.get("crop")):
        raise UsageError(f"--size {request.size} cannot be combined with --resize or --crop. Omit --size.")


def _check_name_unused(workspace: Workspace, name: str) -> None:
    # Names that differ only in case would share a directory on a case-insensitive file system.
    if name.lower() in map(str.lower, workspace.read_settings().hoplites):
        raise UsageError(f"The hoplite {name!r} already exists. Use another name, or edit {workspace.settings_file}.")


def _import_pretrained_model(
    workspace: Workspace,
    request: RegistrationRequest,
    model: str,
    threats: Sequence[Threat],
    defences: DefenceSet | None,
) -> ImportedModel:
    require_libraries()
    from hoplite_core.audit.backbone_selection import select_backbone  # these import torch
    from hoplite_core.audit.model_import import import_model
    from hoplite_core.audit.options import AuditOptions
    from hoplite_core.defences.registry import DEFAULT_DEFENCES
    from hoplite_core.defences.serialization import deserialize_classifier
    from hoplite_core.delivery.repository.ledger import Ledger

    if request.name in Ledger(workspace.ledger_file).list_names():
        raise UsageError(
            f"The hoplite {request.name!r} has earlier releases, from which training would resume instead of from "
            f"{model}. Choose another name."
        )
    model_options = dict(request.model_options)
    new_head = request.new_head
    if model == AUTO_MODEL:
        budget_s = parse_duration(request.budget, "--budget")
        trained_defences = DEFAULT_DEFENCES if defences is None else defences
        backbone, preprocessing = select_backbone(request.sources, threats, trained_defences, budget_s, request.size)
        model = f"timm/{backbone.name}"
        model_options |= asdict(preprocessing)
        new_head = True
    elif request.size:
        model_options["resize"] = ImageSize(request.size, request.size)
    options = AuditOptions(threats=threats, workspace=workspace, **model_options)
    imported_model = import_model(model, request.sources, options, new_head=new_head)
    if request.size and imported_model.info.shape[1:] != (request.size, request.size):
        raise UsageError(
            f"--size {request.size} does not match the model's fixed input shape {imported_model.info.shape}. "
            "Omit --size."
        )
    if defences:
        defences.check_model(deserialize_classifier(imported_model.weights))
    return imported_model


def _build_settings_section(
    workspace: Workspace, request: RegistrationRequest, sources: Sequence[Source], threats: Sequence[Threat]
) -> dict[str, object]:
    section: dict[str, object] = {}
    if request.listed:
        section["listed"] = True
    if request.model is not None:
        section["given"] = workspace.get_pretrained_directory(request.name).relative_to(workspace.root).as_posix()
    section["sources"] = [format_source(source) for source in sources]
    section["budget"] = request.budget
    if request.size and request.model is None:
        section["size"] = request.size
    section["threats"] = [{"norm": threat.norm, "eps": format_eps(threat.eps)} for threat in threats]
    if request.defences is not None:
        section["defences"] = request.defences
    return section
