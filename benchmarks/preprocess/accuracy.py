"""`preprocess` against published and computed reference results, and against simulated truth."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import dgcytof
from benchmarks.common.tables import Row
from benchmarks.preprocess.acquisitions import write_key
from benchmarks.preprocess.pools import DESIGNS, Pool, simulate_pool
from dgcytof.core.bead_sets import BEAD_SETS
from dgcytof.export.fcs import write_fcs
from dgcytof.io.fcs.source import open_fcs
from dgcytof.stages.preprocess import yield_curve_rule
from dgcytof.stages.preprocess.barcode_patterns import select_barcode_columns
from dgcytof.stages.preprocess.beads import BeadEvents, locate_bead_channels
from dgcytof.stages.preprocess.drift import compute_baseline, fit_normalisation, smooth_bead_signal

_POOL_CHANNELS = ("Pd102", "Pd104", "Pd105", "Pd106", "Pd108", "Pd110", "Cd111", "In113", "In115")


def read_event_tables(inputs: list[Path], **options: Any) -> pd.DataFrame:
    """Preprocess `inputs`, and return their rows of `events/` in that order."""
    result = dgcytof.preprocess(inputs, report={"enabled": False}, **options)
    tables = [pd.read_parquet(result.directory / "events" / f"{path.stem}.parquet") for path in inputs]
    return pd.concat(tables, ignore_index=True)


def read_values(path: Path) -> np.ndarray:
    source = open_fcs(path)
    return source.read_stored(0, source.events)


def compute_factors_from_flags(
    paths: list[Path], reference: pd.DataFrame, adds_bright_beads: bool
) -> np.ndarray:
    """Normalise on the published bead flags. `adds_bright_beads` lifts the gates' upper edges."""
    files = []
    for path in paths:
        events, channels = (
            read_values(path),
            locate_bead_channels(open_fcs(path).channels, BEAD_SETS["five-element"]),
        )
        is_bead = reference.loc[reference["file"] == path.name, "is_bead"].to_numpy(bool)
        counts, dna = events[:, channels.columns], events[:, channels.dna_column]
        if adds_bright_beads:
            is_bead = (counts >= counts[is_bead].min(axis=0)).all(axis=1) & (dna <= dna[is_bead].max())
        beads = BeadEvents(np.arange(len(events)), events[:, 0], dna, dna, counts).select(is_bead)
        files.append((events[:, 0], smooth_bead_signal(beads, 0, False, 201), channels))
    baseline = compute_baseline([signal for _, signal, _ in files])
    fits = [(times, fit_normalisation(signal, baseline, channels)) for times, signal, channels in files]
    return np.concatenate([np.interp(times, fit.positions, fit.factors) for times, fit in fits])


def compare_bead_factors(data: Path) -> Iterator[Row]:
    def describe(name: str, factors: Any, reference: pd.DataFrame) -> Row:
        errors = np.abs(np.asarray(factors) / reference["factor"].to_numpy() - 1)
        shares = {f"Within {limit}%, %": 100 * np.mean(errors < limit / 100) for limit in (1, 2)}
        return {"Data": name, **shares, "Median error, %": 100 * np.median(errors)}

    reference = pd.read_csv(data / "raw/beads/finck_factors.csv")
    paths = [data / "raw/beads/finck" / name for name in reference["file"].unique()]
    events = read_event_tables(paths)
    removed = 100 * events["reason"].notna()[reference["is_bead"] == 1].mean()
    yield describe("Finck, beads found", events["factor"], reference) | {
        "Reference beads removed, %": removed
    }
    for name, adds_bright_beads in (
        ("Finck, his beads", False),
        ("Finck, his gates without upper edges", True),
    ):
        yield describe(name, compute_factors_from_flags(paths, reference, adds_bright_beads), reference)
    for name, reference in pd.read_csv(data / "raw/beads/eq_factors.csv").groupby("file"):
        events = read_event_tables([data / "fcs" / name])
        removed = 100 * events["reason"].notna()[reference["removed"].to_numpy(bool)].mean()
        yield describe(name, events["factor"], reference) | {"Reference beads removed, %": removed}


def compare_barcode_calls(data: Path) -> Iterator[Row]:
    directory = data / "raw/debarcode"
    for name, key in (("zunder", "zunder_key.csv"), ("sample_ff", "key.csv")):
        calls = read_event_tables([directory / f"{name}.fcs"], key=directory / key)["sample"]
        reference = pd.read_parquet(directory / f"{name}_calls.parquet")["call"]
        is_shared = calls.notna() & reference.notna()
        yield {
            "Data": name,
            "Agreement, %": 100 * (calls[is_shared] == reference[is_shared].astype(str)).mean(),
            "Yield, %": 100 * calls.notna().mean(),
            "Reference yield, %": 100 * reference.notna().mean(),
        }


def split_repooled_samples(data: Path, directory: Path) -> Row:
    """Pool the debarcoded files of bcrxl again. Their codes have two to five positives among seven masses."""
    paths = sorted((data / "cohort/bcrxl").glob("*.fcs"))
    columns = list(select_barcode_columns(open_fcs(paths[0]).channels))
    samples = [read_values(path)[:, columns] for path in paths]
    truth = np.repeat(np.arange(len(paths)), list(map(len, samples)))
    codes = np.array([np.median(counts, axis=0) > 50 for counts in samples])
    labels = debarcode_pool(Pool(np.concatenate(samples), truth, codes), directory)
    is_assigned = labels >= 0
    agreement = 100 * (labels == truth)[is_assigned].mean()
    return {"Data": "bcrxl, pooled again", "Agreement, %": agreement, "Yield, %": 100 * is_assigned.mean()}


def debarcode_pool(pool: Pool, directory: Path) -> np.ndarray:
    """Return the index of each event's sample according to `preprocess`, or -1."""
    names = _POOL_CHANNELS[: pool.codes.shape[1]]
    write_fcs(directory / "pool.fcs", pool.counts, [f"{name}Di" for name in names])
    key = write_key(directory / "key.csv", pool.codes, [int(name[2:]) for name in names])
    samples = read_event_tables([directory / "pool.fcs"], key=key, beads="none")["sample"]
    return samples.str[1:].fillna("-1").to_numpy(int)


def count_published_errors(pool: Pool, assigned_count: int) -> int:
    """Return the published rule's wrong assignments when it assigns `assigned_count` events.

    Its cut-offs are either the estimated ones, all moved alike, or one for all codes: whichever errs less.
    """
    signals, error_counts = np.arcsinh(pool.counts.astype(np.float64) / 5), []
    calls = yield_curve_rule.call_preliminary_codes(signals, pool.codes)
    for cutoffs in (yield_curve_rule.estimate_cutoffs(calls, len(pool.codes)), np.zeros(len(pool.codes))):
        margins, rank = (
            np.sort((calls.separations - cutoffs[calls.codes])[calls.codes >= 0])[::-1],
            assigned_count,
        )
        for _ in range(4):  # The Mahalanobis filter removes some of the events above the cut-off.
            labels = yield_curve_rule.apply_cutoffs(
                signals, calls, cutoffs + margins[min(rank, len(margins)) - 1]
            )
            rank += assigned_count - int((labels >= 0).sum())
        error_counts.append(int(((labels >= 0) & (labels != pool.truth)).sum()))
    return min(error_counts)


def compare_simulated_pools(directory: Path, event_count: int, seeds: range) -> Iterator[Row]:
    for name, design in DESIGNS.items():
        totals = np.zeros(5, int)
        for seed in seeds:
            pool = simulate_pool(design, event_count, seed)
            labels = debarcode_pool(pool, directory)
            is_correct, assigned_count = labels == pool.truth, int((labels >= 0).sum())
            errors = assigned_count - is_correct.sum(), count_published_errors(pool, assigned_count)
            totals += [is_correct.sum(), (pool.truth >= 0).sum(), *errors, errors[0] > errors[1]]
        yield {
            "Pool": name,
            "Cells recovered, %": 100 * totals[0] / totals[1],
            "Wrong": totals[2],
            "Wrong by the published rule": totals[3],
            "Pools with more wrong": totals[4],
        }


def compare_spillover(data: Path) -> Iterator[Row]:
    directory = data / "raw/spillover"
    cells, options = directory / "mp_cells.fcs", {"beads": "none", "report": {"enabled": False}}
    for name in ("ss_exp", "ss_exp_2016"):
        result = dgcytof.preprocess(cells, single_stains=directory / f"{name}.fcs", **options)
        matrix, reference = (
            pd.read_csv(path, index_col=0)
            for path in (result.directory / "spillover.csv", directory / f"{name}_matrix.csv")
        )
        yield {
            "Result": f"matrix from {name}",
            "Largest difference": np.abs((matrix - reference).to_numpy()).max(),
        }
    result = dgcytof.preprocess(cells, spillover=directory / "ss_exp_matrix.csv", **options)
    differences = (
        read_values(result.fcs / cells.name) - pd.read_parquet(directory / "mp_cells_nnls.parquet").to_numpy()
    )
    yield {"Result": "compensated counts", "Largest difference": float(np.abs(differences).max())}
