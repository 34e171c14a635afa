"""A simulated study on disk, in a typical lab's directory layout."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from dgcytof.conf.settings import count_usable_cores
from dgcytof.core.cells import NONE
from dgcytof.io.safe_text import write_csv
from dgcytof.simulate.blood import PLANTED, POPULATIONS, marker_channels
from dgcytof.simulate.cells import INSTRUMENT, Donor, shift_batch


@dataclass(frozen=True)
class Study:
    """A study's paths and true labels.

    `reference` is a directory with one FCS file per gate or, if it has ungated cells, a Parquet table.
    `truth` has each sample's int16 indices into `populations`: NONE if ungated, and lower for an artifact.
    """

    reference: Path
    cohort: Path
    sheet: Path
    panel: Path
    files: tuple[Path, ...]
    markers: tuple[str, ...]
    truth: dict[str, np.ndarray]
    populations: tuple[str, ...] = POPULATIONS
    planted: str = PLANTED

    def relocate(self, directory: Path) -> Study:
        """Return the same study after its files were moved to `directory`."""
        cohort = directory / self.cohort.name
        return replace(
            self,
            reference=directory / self.reference.name,
            cohort=cohort,
            sheet=directory / self.sheet.name,
            panel=directory / self.panel.name,
            files=tuple(cohort / file.name for file in self.files),
        )


def write_study(
    directory: Path,
    *,
    samples: int = 6,
    cells: int | Sequence[int] = 10_000,
    reference_cells: int = 30_000,
    markers: int = 32,
    seed: int = 0,
    planted: float = 0.02,
    ungated: float = 0,
    shifted: int = 0,
    artifact_fraction: float = 0,
    instrument: bool = True,
    workers: int | None = None,
) -> Study:
    """Write a gated reference, a cohort of FCS files, a sample sheet and a panel under `directory`.

    `cells` is the events in each sample, or a list with one number a sample. Samples alternate between
    control and treated; the planted population is a fraction `planted` of the controls and twice that of the
    others. The last `shifted` samples are a second batch, and then the sheet has a `batch` column.
    `artifact_fraction` of the cohort's events are not single live cells. Without `instrument`, files hold
    markers alone. `workers` threads write them, by default one for each core.
    """
    from dgcytof.export.fcs import write_fcs

    sizes = [cells] * samples if isinstance(cells, int) else list(cells)
    names = [f"donor_{number:0{max(2, len(str(len(sizes))))}}" for number in range(1, len(sizes) + 1)]
    files = tuple(directory / "cohort" / f"{name}.fcs" for name in names)
    features = marker_channels(markers)
    channels = (*INSTRUMENT, *features) if instrument else features
    header = [channel.name for channel in channels], [channel.label for channel in channels]
    first_shifted = len(sizes) - shifted

    def write_sample(index: int) -> np.ndarray:
        rng = np.random.default_rng([seed, index + 1])
        donor = Donor(markers, rng, planted * (1 + index % 2), ungated, variation=1)
        truth = donor.draw_labels(sizes[index], artifact_fraction)
        chunks = donor.iter_events(truth, instrument)
        write_fcs(
            files[index], _shift_chunks(chunks, markers, seed) if index >= first_shifted else chunks, *header
        )
        return truth

    with ThreadPoolExecutor(workers or count_usable_cores()) as threads:
        truth = dict(zip(names, threads.map(write_sample, range(len(sizes))), strict=True))

    donor = Donor(markers, np.random.default_rng([seed, 0]), 0, ungated, variation=0)
    gates = donor.draw_labels(reference_cells)
    reference = directory / ("reference.parquet" if ungated else "reference")
    if ungated:
        _write_table(reference, donor.draw_counts(gates), gates, [channel.marker for channel in features])
    else:
        for gate in np.unique(gates):
            events = donor.iter_events(gates[gates == gate], instrument)
            write_fcs(reference / f"reference_{POPULATIONS[gate]}.fcs", events, *header)

    sheet = {
        "file_name": [file.name for file in files],
        "sample_id": names,
        "condition": [("control", "treated")[index % 2] for index in range(len(sizes))],
    }
    if shifted:
        sheet["batch"] = ["day_1"] * first_shifted + ["day_2"] * shifted
    write_csv(directory / "samples.csv", sheet)
    panel = {
        "fcs_colname": header[0],
        "antigen": [channel.marker for channel in channels],
        "marker_class": ["type" if channel.role == "marker" else "none" for channel in channels],
    }
    write_csv(directory / "panel.csv", panel)
    return Study(
        reference=reference,
        cohort=directory / "cohort",
        sheet=directory / "samples.csv",
        panel=directory / "panel.csv",
        files=files,
        markers=tuple(channel.marker for channel in features),
        truth=truth,
    )


def _shift_chunks(chunks: Iterator[np.ndarray], markers: int, seed: int) -> Iterator[np.ndarray]:
    for events in chunks:
        events[:, -markers:] = shift_batch(events[:, -markers:], seed=seed)
        yield events


def _write_table(path: Path, counts: np.ndarray, gates: np.ndarray, markers: list[str]) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    labels = pa.array(POPULATIONS).take(pa.array(gates, mask=gates == NONE))
    pq.write_table(pa.table([*counts.T, labels], names=[*markers, "label"]), path)
