"""Determines the scale of each input of a cohort, and checks it against the model's reference."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from dgcytof.core.errors import SettingsError
from dgcytof.core.message_formatting import format_list
from dgcytof.core.samples import Source
from dgcytof.io.fcs.source import FcsSource
from dgcytof.io.inputs import PARQUET_SUFFIXES, OpenedInput
from dgcytof.io.metadata import scale
from dgcytof.io.metadata.sample_sheet import SampleKey
from dgcytof.io.metadata.scale import ScaleEstimate
from dgcytof.io.metadata.scale_check import MIN_CELLS, ReferenceLevels
from dgcytof.io.rescaled_source import RescaledSource
from dgcytof.io.validation_report import ValidationReport, format_file_list
from dgcytof.stages.sampling import spread_rows

if TYPE_CHECKING:
    from dgcytof.conf.settings import Settings
    from dgcytof.core.model import Model

_HEAD_CELLS = 128
_SMALL_PROBE_CELLS = 512
_POOLED_FILES = 8
_MAX_DECODED_ROWS = 10_000


@dataclass
class InputSamples:
    """One file or table, with a source, key and batch per sample. `columns` are the markers' channels."""

    input: OpenedInput
    columns: tuple[int, ...]
    sources: list[Source]
    keys: list[SampleKey]
    batches: list[str | None]
    estimate: ScaleEstimate = scale.COUNTS

    @property
    def origin(self) -> str:
        return self.input.origin

    @property
    def is_large_parquet(self) -> bool:
        is_parquet = self.origin.lower().endswith(PARQUET_SUFFIXES)
        return is_parquet and len(self.sources) == 1 and self.sources[0].events > _MAX_DECODED_ROWS

    def take_probe(self, cell_count: int, is_quick: bool = False) -> np.ndarray:
        """Return about `cell_count` evenly spaced events, the same number from each sample.

        With `is_quick`, a large Parquet file gives its first events, as others need a row group decoded.
        """
        if is_quick and self.is_large_parquet:
            return self.sources[0].take(np.arange(cell_count), self.columns)
        count = -(-cell_count // len(self.sources))
        return np.concatenate([s.take(spread_rows(s.events, count), self.columns) for s in self.sources])


def resolve_cohort_scales(
    inputs: Sequence[InputSamples], model: Model | None, settings: Settings, report: ValidationReport
) -> None:
    """Set each input's `estimate`, and wrap its `sources` if they need rescaling to the model's scale."""
    reference = ReferenceLevels(model.reference, model.cofactor) if model else None
    cofactor = model.cofactor if model else settings.cofactor or scale.MASS_COFACTOR
    input_cofactor = settings.cofactor or cofactor
    estimates = [ScaleEstimate("counts", is_tentative=True)] * len(inputs)
    for index, item in enumerate(inputs):
        with report.collect_errors():
            is_raw = _is_clearly_raw(item, settings.scale, reference)
            estimates[index] = scale.COUNTS if is_raw else _estimate_scale(item, settings.scale, reference)
    origins, formats = [item.origin for item in inputs], [type(item.input.data) for item in inputs]
    # Raw files of one format share the instrument's scale, so a few of them are compared as one sample.
    groups: dict[object, list[InputSamples]] = defaultdict(list)
    for item, estimate in zip(inputs, scale.resolve_scales(estimates, origins, formats, report), strict=True):
        item.estimate = estimate
        _apply_scale(item, input_cofactor, cofactor, report)
        groups[type(item.input.data) if estimate.scale == "counts" else item.origin].append(item)
    if reference is None or report.problems:
        return
    if input_cofactor != cofactor and all(item.estimate.scale == "counts" for item in inputs):
        raise SettingsError(
            f"cofactor={input_cofactor:g} applies to transformed inputs, but all inputs are counts, "
            f"and the model was trained with {cofactor:g}. Leave it unset, or train again with it."
        )
    add_message = report.add_warning if settings.scale != "auto" and settings.cofactor else report.add_problem
    for group in groups.values():
        with report.collect_errors():
            compare = partial(_compare_with_reference, group, reference, input_cofactor)
            if compare(is_quick=True) and (message := compare(is_quick=False)):
                add_message(format_file_list([item.origin for item in group], 5), message)


def _is_clearly_raw(item: InputSamples, stated_scale: str, reference: ReferenceLevels | None) -> bool:
    """Test the first events. This fast path accepts nearly every raw file."""
    source = item.sources[0]
    if stated_scale == "arcsinh":
        return False
    if not isinstance(source, FcsSource):
        head = source.take(np.arange(min(source.events, _HEAD_CELLS)), item.columns)
    elif stated_scale == "counts" or (source.is_integer and not source.may_be_binned):
        return True
    else:
        head = source.read_stored(0, _HEAD_CELLS).take(item.columns, axis=1)
    return scale.is_mostly_bright(head) and (
        scale.compute_range_fill(head) <= scale.MAX_COUNTS_FILL
        or not (scale.fills_range(head) or (reference and reference.is_rescaled_transform(head)))
    )


def _estimate_scale(
    item: InputSamples, stated_scale: str, reference: ReferenceLevels | None
) -> ScaleEstimate:
    source = item.sources[0]
    is_integer = isinstance(source, FcsSource) and source.is_integer
    linear_item = item if isinstance(source, FcsSource) and source.spillover is not None else None
    if isinstance(source, FcsSource):
        item = replace(item, sources=[source.as_stored()])
    estimate_scale = scale.estimate_integer_scale if is_integer else scale.estimate_scale
    names = [item.sources[0].channels[column].marker for column in item.columns]
    values = item.take_probe(_SMALL_PROBE_CELLS, is_quick=True)
    # The first events of a raw file may be debris, which is dim but lacks the transform's shape.
    is_reliable = np.isfinite(values).all() and (
        not item.is_large_parquet or scale.is_clearly_arcsinh(values)
    )
    is_arcsinh = stated_scale != "counts" and is_reliable and estimate_scale(values, names) == scale.ARCSINH
    if is_arcsinh and not (reference and reference.fits_as_dim_counts(values)):
        return scale.ARCSINH
    values = item.take_probe(scale.PROBE_CELLS)
    empty_names = [names[index] for index in np.flatnonzero(np.isnan(values).all(axis=0))]
    if len(values) >= MIN_CELLS and 0 < len(empty_names) < len(names):
        problem = f"has no values for {format_list(empty_names)}. Fill them in, or use a model without them."
        return ScaleEstimate("counts", problem=problem)
    estimate = scale.STATED_SCALES.get(stated_scale) or estimate_scale(values, names)
    values = scale.select_finite_rows(values)
    if reference is None or stated_scale == "counts" or not len(values):
        return estimate
    if stated_scale == "auto" and estimate != scale.COUNTS and reference.fits_as_dim_counts(values):
        return scale.COUNTS
    revised = reference.revise_estimate(estimate, values)
    # Strong spillover also fills the range, so counts get a second comparison, after compensation.
    if revised.problem and not estimate.problem and estimate != scale.ARCSINH and linear_item:
        compensated = scale.select_finite_rows(linear_item.take_probe(scale.PROBE_CELLS))
        return revised if reference.is_rescaled_transform(compensated) else scale.COUNTS
    return revised


def _apply_scale(
    item: InputSamples, input_cofactor: float, cofactor: float, report: ValidationReport
) -> None:
    estimate, description = item.estimate, item.estimate.describe(cofactor)
    if isinstance(item.sources[0], FcsSource):
        item.sources = [item.sources[0].select_scale(estimate.scale, item.origin, report)]
    if estimate.divisor:
        columns, factor = frozenset(item.columns), 1 / estimate.divisor
        item.sources = [RescaledSource(source, columns, factor, is_linear=True) for source in item.sources]
    elif estimate.scale == "arcsinh" and (factor := input_cofactor / cofactor) != 1:
        description = f"arcsinh(x / {input_cofactor:g}), converted to the model's cofactor {cofactor:g}"
        columns = frozenset([*item.columns, *_find_transformed_columns(item)])
        item.sources = [RescaledSource(source, columns, factor, is_linear=False) for source in item.sources]
    report.add_note(item.origin, description)


def _find_transformed_columns(item: InputSamples) -> list[int]:
    """Return the intensity channels with arcsinh-range values. DNA and bead channels are often left raw."""
    source = max(item.sources, key=lambda source: source.events)
    untransformed_roles = ("time", "length", "gaussian", "scatter", "other")
    columns = [index for index, c in enumerate(source.channels) if c.role not in untransformed_roles]
    values = source.take(spread_rows(source.events, _SMALL_PROBE_CELLS), columns)
    is_raw = (np.isfinite(values) & (values > scale.ARCSINH_MAX)).any(axis=0)
    return [column for column, raw in zip(columns, is_raw, strict=True) if not raw]


def _compare_with_reference(
    group: Sequence[InputSamples], reference: ReferenceLevels, input_cofactor: float, is_quick: bool
) -> str:
    """Return how the inputs in `group` differ from the reference's scale and how to fix it, or ""."""
    probed = [group[index] for index in spread_rows(len(group), _POOLED_FILES)]
    probes = [item.take_probe(_SMALL_PROBE_CELLS // len(probed), is_quick=is_quick) for item in probed]
    values, estimate = scale.select_finite_rows(np.concatenate(probes)), group[0].estimate
    if estimate.scale == "counts":
        values = np.arcsinh(values / reference.cofactor)
    if not reference.measure_difference(values).is_mismatch(estimate.scale):
        return ""
    gain = reference.estimate_gain(values)
    if estimate.scale == "counts":
        cause = (
            "If the reference held low raw counts, train again with scale=counts. "
            "If the model was trained on transformed values, train again and set cofactor= to theirs "
            f"(about {float(f'{reference.cofactor * gain:.2g}'):g}). If this input is logarithmic"
        )
    elif estimate.divisor:
        cause = "It holds channel values, which cannot be converted"
    else:
        cause = (
            "If it was transformed with another cofactor, set cofactor= to that "
            f"(about {float(f'{input_cofactor / gain:.2g}'):g}), and also in train if the reference was "
            "transformed. If it is logicle, logarithmic, rescaled or transformed twice"
        )
    return (
        f"is on another scale than the model's: its bright markers are {max(gain, 1 / gain):.3g} times "
        f"{'higher' if gain > 1 else 'lower'} than the reference's. {cause}, export it as the reference was. "
        f"If only its staining differs, set scale={estimate.scale} cofactor={input_cofactor:g} to accept it."
    )
