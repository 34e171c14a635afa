"""Rules that mark the events of a raw mass cytometry file that are not single live cells."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from dgcytof.core.cells import BEAD, DEAD, DEBRIS, DOUBLET
from dgcytof.core.samples import Scale, Source
from dgcytof.stages.clean import artifact_detection as detection
from dgcytof.stages.clean.event_sample import EventSample, Threshold
from dgcytof.stages.preprocess.barcode_patterns import is_still_barcoded, select_barcode_columns


class Rule(NamedTuple):
    """An event that all `thresholds` select gets `reason`. They are in the file's stored units."""

    reason: int
    thresholds: tuple[Threshold, ...]


@dataclass(frozen=True)
class Cleaning:
    """One sample's rules. The first that matches an event gives its reason.

    `is_barcoded` is whether the events carry several barcodes, as those of a pool of samples do.
    """

    rules: tuple[Rule, ...]
    is_barcoded: bool = False

    @property
    def columns(self) -> tuple[int, ...]:
        """The source's channels that the rules read."""
        return tuple(sorted({threshold.channel for rule in self.rules for threshold in rule.thresholds}))

    def locate_rules(self, columns: Mapping[int, int]) -> list[tuple[int, list[tuple[int, float, bool]]]]:
        """Return `Segment.cleaning_rules` for a block in which `columns` gives each channel's column."""
        return [
            (reason, [(columns[channel], value, above) for channel, value, above in thresholds])
            for reason, thresholds in self.rules
        ]


def fit_cleaning(source: Source, scale: Scale = "counts", cofactor: float = 5.0) -> Cleaning | None:
    """Fit a sample's rules on its own events. Return None if it is clean, or lacks the required channels."""
    columns = detection.select_diagnostic_columns(source.channels)
    barcode_columns = select_barcode_columns(source.channels)
    if not ((columns or barcode_columns) and source.events):
        return None
    events = EventSample(source, columns + barcode_columns, scale, cofactor)
    rules = _fit_rules(events) if columns else ()
    is_barcoded = is_still_barcoded([events.get_counts(column) for column in barcode_columns])
    return Cleaning(rules, is_barcoded) if rules or is_barcoded else None


def _fit_rules(events: EventSample) -> tuple[Rule, ...]:
    dna, rules = detection.estimate_dna_level(events), []
    for reason, find_artifacts in (
        (BEAD, detection.find_beads),
        (DEBRIS, detection.find_debris),
        (DOUBLET, detection.find_doublets),
        (DEAD, detection.find_dead_cells),
    ):
        for thresholds in find_artifacts(events, dna):
            # Beads too rare to be among the sampled events could still form a cluster in a large cohort.
            if events.remove(thresholds) or (reason == BEAD and len(events.rows) < events.source.events):
                rules.append(Rule(reason, tuple(map(events.convert_to_stored_units, thresholds))))
    return tuple(rules)
