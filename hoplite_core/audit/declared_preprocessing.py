"""Applying the preprocessing that a model declares in its embedded metadata or in nearby configuration files."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from hoplite_core.audit.loaded_model import LoadedModel
from hoplite_core.audit.metadata.documents import MetadataDocument
from hoplite_core.audit.metadata.parsing import (
    parse_channel_order,
    parse_class_names,
    parse_normalization,
    parse_resize_spec,
)
from hoplite_core.audit.options import AuditOptions
from hoplite_core.audit.preprocessing import Normalization
from hoplite_core.audit.warning_collector import WarningCollector, logger
from hoplite_core.errors import HopliteError, UsageError


def apply_metadata(loaded_model: LoadedModel, options: AuditOptions, collector: WarningCollector) -> LoadedModel:
    """Return `loaded_model` with the preprocessing that its documents declare, except for what `options` specifies.

    Raises:
        HopliteError: A document declares preprocessing that is invalid or unsupported.
    """
    find_value = partial(_find_declared_value, loaded_model.documents, collector)
    normalization = loaded_model.normalization or Normalization()
    # With only one of --mean and --std, the other still comes from the metadata.
    if options.mean is None or options.std is None:
        declared = find_value(
            partial(parse_normalization, channel_count=loaded_model.channel_count), "--mean and --std", str
        )
        normalization = declared or normalization
    if options.channel_order is None:
        channel_order = find_value(parse_channel_order, "--channel-order", "--channel-order {}".format)
        normalization = replace(normalization, channel_order=channel_order or "rgb")
    resize_spec = loaded_model.resize_spec
    if options.resize is None and options.crop is None:
        parse = partial(parse_resize_spec, required_size=loaded_model.required_size)
        resize_spec = find_value(parse, "--resize and --crop", lambda spec: spec.description) or resize_spec
    class_names = next(filter(None, map(parse_class_names, loaded_model.documents)), loaded_model.candidate_class_names)
    return replace(
        loaded_model, normalization=normalization, resize_spec=resize_spec, candidate_class_names=class_names
    )


def _find_declared_value[Value](
    documents: Sequence[MetadataDocument],
    collector: WarningCollector,
    parse: Callable[[MetadataDocument], Value | None],
    option_names: str,
    describe: Callable[[Value], str],
) -> Value | None:
    """Return the first value that `parse` finds in `documents`, and warn about later documents that differ."""
    declared: list[tuple[str, Value]] = []
    for document in documents:
        try:
            value = parse(document)
        except (ValueError, UsageError) as error:
            if document.is_general or declared:
                continue
            raise HopliteError(
                f"Cannot apply the preprocessing in {document.source}: {str(error).rstrip('.')}. "
                f"Correct the configuration, or override it with {option_names}."
            ) from None
        if value is not None:
            declared.append((document.source, value))
    if not declared:
        return None
    source, value = declared[0]
    logger.info(f"Using {describe(value)}, from {source}.")
    for other_source, other_value in declared[1:]:
        if describe(other_value) != describe(value):
            collector.warn(
                f"{source} declares {describe(value)}, but {other_source} declares {describe(other_value)}. "
                f"The first is used; override it with {option_names}."
            )
    return value
