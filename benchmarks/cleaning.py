"""What cleaning removes from each public mass cytometry file, and what it costs."""

from __future__ import annotations

import argparse
import json
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.common.datasets import add_data_option
from benchmarks.common.tables import Row, format_table
from benchmarks.common.timing import measure_min_seconds
from dgcytof.backends import select_backend
from dgcytof.conf.compose import compose
from dgcytof.core.cells import BEAD, REASONS
from dgcytof.io.fcs.source import open_fcs
from dgcytof.kernels.segments import Segment
from dgcytof.simulate import simulate_reference, write_study
from dgcytof.stages.classification.classifier import Classifier
from dgcytof.stages.clean import fit_cleaning
from dgcytof.workflows.fit import fit_model

_MARKER_COUNT = 13


def create_classifier() -> Classifier:
    """The labelling kernel applies the cleaning rules, and any model serves for that."""
    backend, settings = select_backend("cpu"), compose(["method.network.batches=100"])
    return Classifier(backend, fit_model(simulate_reference(3000, _MARKER_COUNT), settings, backend))


def read_with_rules(path: Path, classifier: Classifier) -> Segment:
    source = open_fcs(path)
    cleaning, channels = fit_cleaning(source), np.arange(len(source.channels))
    rules = cleaning.locate_rules(dict(zip(channels, channels, strict=True))) if cleaning else []
    block = source.read(0, source.events, np.resize(channels[::-1], _MARKER_COUNT)[::-1], classifier.backend)
    return Segment(block, gain=1 / classifier.model.cofactor, cleaning_rules=rules)


def count_removed_events(data: Path, classifier: Classifier) -> Iterator[Row]:
    files = json.loads((data / "fcs/expected.json").read_text())
    sets = {name: [data / "fcs" / name] for name, facts in files.items() if facts["kind"] == "mass"}
    sets |= {name: sorted((data / name).glob("*.fcs")) for name in ("gates/bendall_basal", "cohort/bcrxl")}
    for name, paths in sets.items():
        batch = classifier.load_batch([read_with_rules(path, classifier) for path in paths])
        counts = np.bincount(classifier.label_on_host(batch).reason, minlength=len(REASONS))
        yield {"Data": name, "Events": counts.sum(), **dict(zip(REASONS[BEAD:], counts[BEAD:], strict=True))}


def measure_costs(directory: Path, classifier: Classifier) -> Row:
    options, event_count = {"reference_cells": 100, "markers": _MARKER_COUNT}, 100_000
    clean = open_fcs(write_study(directory / "clean", cells=[5000], **options).files[0])
    segment = read_with_rules(
        write_study(directory / "raw", cells=[event_count], artifact_fraction=0.2, **options).files[0],
        classifier,
    )
    steps = {
        "fit": partial(fit_cleaning, clean),
        "with rules": partial(classifier.label_batch, classifier.load_batch([segment])),
        "without": partial(
            classifier.label_batch, classifier.load_batch([segment._replace(cleaning_rules=())])
        ),
    }
    seconds = measure_min_seconds(steps, 20)
    return {
        "Deciding that 5,000 events are clean, ms": 1e3 * seconds["fit"],
        "Applying all four rules, ns an event": 1e9
        * (seconds["with rules"] - seconds["without"])
        / event_count,
    }


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.cleaning", description=__doc__)
    add_data_option(parser)
    data, classifier = parser.parse_args(arguments).data, create_classifier()
    print(format_table(list(count_removed_events(data, classifier))))
    with TemporaryDirectory() as directory:
        print(format_table([measure_costs(Path(directory), classifier)]))


if __name__ == "__main__":
    main()
