"""Teach a run's model the clusters that a user has named."""

from __future__ import annotations

import logging
import unicodedata
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from dgcytof.backends import Backend, select_backend
from dgcytof.backends.cpu import CpuBackend
from dgcytof.conf.compose import compose
from dgcytof.conf.method import MethodSettings
from dgcytof.conf.settings import Settings
from dgcytof.core.cells import NONE
from dgcytof.core.errors import InputError, OutputError
from dgcytof.core.message_formatting import format_list
from dgcytof.core.model import Model
from dgcytof.core.samples import Reference
from dgcytof.io.metadata.sheets import read_sheet
from dgcytof.io.model_file import check_model_path, compute_model_id, load_model
from dgcytof.io.safe_text import unescape_formula
from dgcytof.report.naming import RESERVED, get_phenotypes, get_run_tag
from dgcytof.results import Results
from dgcytof.stages.classification.boundaries import transfer_boundaries
from dgcytof.stages.classification.classifier import Classifier
from dgcytof.stages.classification.reference_summary import build_synthetic_reference, get_classes
from dgcytof.workflows.train import train, write_model

if TYPE_CHECKING:
    import pandas as pd

logger = logging.getLogger(__name__)

_NEIGHBOUR_COUNT = 15
_MIN_CLUSTER_FRACTION = 0.2
_RADIUS_QUANTILE = 0.99


def promote(
    directory: str | PathLike[str],
    names: str | PathLike[str] | Mapping[str, str | None] | pd.DataFrame,
    out: str | Path | None,
    settings: Settings,
    seed: int | None = None,
) -> Model:
    """Return a model that also has the named clusters, trained with the settings of the run's model.

    `names` is a sheet with the columns `cluster` and `name`, or a mapping. Clusters of one name merge, a
    population's name adds to that population, and a cluster with no name is left out. The populations that
    `cluster` made are clusters too: the named ones replace them.
    """
    results = Results(directory)
    previous = results.model
    unnamed = get_phenotypes(previous)
    known = () if unnamed else previous.populations
    populations, targets = assign_populations(read_names(names, results), known)
    if out is not None:
        _refuse_to_replace(previous, Path(out))
        check_model_path(out, settings.overwrite)
    for index, name in enumerate(populations):
        if clusters := [cluster for cluster, target in targets.items() if target == index]:
            message = "Adding %s to %s." if index < len(known) else "Learning %s as %s."
            logger.info(message, format_list(clusters), name)
    if unnamed_count := len(unnamed) + len(results.clusters) - len(targets):
        logger.info("Clusters left out, as they have no name: %d.", unnamed_count)

    backend = select_backend(settings.device, thread_count=settings.workers)
    original = compose(keywords=previous.settings)
    reference, weight = extend_reference(results, populations, targets, backend)
    # Unlike the model of `cluster`, this one may leave a cell unassigned.
    method = replace(original.method, far=MethodSettings().far) if unnamed else original.method
    settings = replace(settings, method=method, seed=original.seed if seed is None else seed)
    model = train(reference, None, settings, backend, weight)
    if previous.boundaries is not None:  # The samples that chose them are gone, so they cannot be refitted.
        classes = get_classes(reference.label, len(populations))
        boundaries = transfer_boundaries(
            previous.boundaries, Classifier(backend, model), reference.values, classes
        )
        model = replace(model, boundaries=boundaries)
    return write_model(model, out, settings.overwrite)


def read_names(
    names: str | PathLike[str] | Mapping[str, str | None] | pd.DataFrame, results: Results
) -> dict[str, str]:
    """Return the name of each cluster that has one, checked against the run."""
    if isinstance(names, Mapping):
        origin, run_tags = "names", {names.get("run") or ""}
        rows = [(origin, cluster, name or "") for cluster, name in names.items() if cluster != "run"]
    else:
        sheet = read_sheet(names, {"cluster": (), "name": (), "run": ()}, required=("cluster", "name"))
        origin, run_tags = sheet.origin, {row.get("run", "") for row in sheet.rows}
        rows = [
            (f"{origin}, line {line}", row["cluster"], unescape_formula(row["name"]))
            for line, row in zip(sheet.lines, sheet.rows, strict=True)
        ]
    if other_runs := {tag.lower() for tag in run_tags} - {"", get_run_tag(results)}:
        raise InputError(
            f"{origin} was saved for a different run ({', '.join(sorted(other_runs))}), whose clusters "
            f"are not those of {results.directory} ({get_run_tag(results)}). Give that run's "
            "directory, or name the clusters again in this run's report.html."
        )

    clusters = [
        name for name in results.clusters["cluster"] if (results.sampled_cells["cluster"] == name).any()
    ]
    clusters = [*get_phenotypes(results.model), *clusters]
    names_by_cluster: dict[str, str] = {}
    for location, raw_cluster, name in rows:
        cluster, name = _normalise_name(raw_cluster).lower(), _normalise_name(name)
        if not name and cluster not in clusters:
            continue
        if cluster not in clusters:
            raise InputError(
                f"{location}: {results.directory} has no cluster {raw_cluster!r}. "
                f"Its clusters are: {', '.join(clusters) or 'none'}."
            )
        if RESERVED.fullmatch(name) and name not in results.model.populations:
            raise InputError(
                f"{location}: dgcytof uses the name {name!r} itself. Choose another, or leave the name empty "
                f"to dismiss {cluster}."
            )
        if names_by_cluster.setdefault(cluster, name).lower() != name.lower():
            raise InputError(
                f"{location}: {cluster} is both {names_by_cluster[cluster]!r} and {name!r}. "
                "Keep one row for it."
            )
    if not any(names_by_cluster.values()):
        raise InputError(f"{origin}: no cluster has a name, so there is nothing to learn. Name at least one.")
    return {cluster: names_by_cluster[cluster] for cluster in clusters if names_by_cluster.get(cluster)}


def assign_populations(
    names: dict[str, str], known: tuple[str, ...]
) -> tuple[tuple[str, ...], dict[str, int]]:
    """Return the new model's populations, which start with `known`, and each cluster's index among them.

    Names that differ only in case or spacing are one name, unless the old model tells them apart.
    """
    populations, targets = list(known), {}
    for cluster, name in names.items():
        matches = [
            index for index, other in enumerate(populations) if _normalise_name(other).lower() == name.lower()
        ]
        if not matches:
            matches = [len(populations)]
            populations.append(name)
        targets[cluster] = min(matches, key=lambda index: _normalise_name(populations[index]) != name)
    return tuple(populations), targets


def extend_reference(
    results: Results, populations: tuple[str, ...], targets: dict[str, int], backend: Backend
) -> tuple[Reference, np.ndarray]:
    """Return the model's synthetic reference plus the clusters' cells, and each row's weight in cells."""
    model, previous = results.model, results.model.reference
    cells, values = _read_corrected_cells(results)
    label = cells["cluster"].astype(object).map(targets).fillna(NONE).to_numpy(np.int16)
    weight, is_promoted = cells["weight"].to_numpy(), label != NONE
    if unnamed := get_phenotypes(model):
        # The network's own labels put the new boundaries where the run's were.
        codes = np.array([targets.get(name, NONE) for name in unnamed], np.int16)
        previous = replace(
            previous, label=codes[Classifier(backend, model).label_values(previous.values).best_match]
        )
    if absent := sorted(targets.keys() - unnamed.keys() - set(cells["cluster"])):
        raise InputError(
            f"{results.directory}: {absent[0]} occurs only in samples with a suspect marker, so it cannot be "
            "learnt. Leave its name empty."
        )

    is_kept = previous.label != NONE
    is_kept[~is_kept] = ~_find_cells_in_clusters(
        backend, previous.values[~is_kept], values, is_promoted, weight
    )
    if not is_kept.all():
        logger.info("Ungated reference cells left out, as they lie in a named cluster: %d.", (~is_kept).sum())

    # A cluster gets the fraction of the new reference that it has of the cohort, which discovery compares.
    fractions = weight[is_promoted] / weight.sum()
    gates, known = previous.enclosing_gate, (*model.populations, *model.parent_gates)
    parents = {
        populations[index]: parent
        for cluster, index in targets.items()
        if (parent := results.parents.get(cluster)) and populations[index] not in known
    }
    reference = replace(
        build_synthetic_reference(model),
        values=np.concatenate([previous.values[is_kept], values[is_promoted]]),
        label=np.concatenate([previous.label[is_kept], label[is_promoted]]),
        sample=np.zeros(is_kept.sum() + is_promoted.sum(), np.int32),
        populations=populations,
        parents=model.parents | parents,
        enclosing_gate=None
        if gates is None
        else np.r_[gates[is_kept], np.full(is_promoted.sum(), NONE, np.int16)],
    )
    return reference, np.concatenate([previous.weight[is_kept], fractions * previous.weight.sum()])


def _read_corrected_cells(results: Results) -> tuple[pd.DataFrame, np.ndarray]:
    """Return the sampled cells of samples with no suspect marker, and their values as labelled."""
    cells = results.sampled_cells[~results.sampled_cells["status"].isin(["removed", "withheld"])]
    if results.run["format_version"] == 1:  # Its values are corrected, and its markers were not checked.
        return cells, cells[list(results.marker_columns)].to_numpy(np.float32)
    cells = cells[cells["sample"].isin(results.samples["sample"][results.samples["suspect_markers"].isna()])]
    values = cells[list(results.marker_columns)].to_numpy(np.float32, copy=True)
    for sample, rows in cells.groupby("sample").indices.items():
        if correction := results.correction(sample):
            values[rows] = correction.apply(CpuBackend(), values[rows])
    return cells, values


def _find_cells_in_clusters(
    backend: Backend, queries: np.ndarray, values: np.ndarray, is_promoted: np.ndarray, weight: np.ndarray
) -> np.ndarray:
    """Return a mask of the ungated cells `queries` whose labels would contradict a named cluster.

    They are as close to the clusters' cells as those are to each other, and at least `_MIN_CLUSTER_FRACTION`
    of the cohort's cells around them are in the clusters.
    """
    is_inside, members = np.zeros(len(queries), bool), values[is_promoted]
    if not (len(queries) and len(members)):
        return is_inside
    radius = np.quantile(backend.find_neighbours(members, members, 2)[1][:, -1], _RADIUS_QUANTILE)
    rows = np.flatnonzero(backend.find_neighbours(members, queries, 1)[1][:, 0] <= radius)
    if len(rows):
        neighbours, _ = backend.find_neighbours(values, queries[rows], _NEIGHBOUR_COUNT)
        fractions = np.average(is_promoted[neighbours], axis=1, weights=weight[neighbours])
        is_inside[rows] = fractions >= _MIN_CLUSTER_FRACTION
    return is_inside


def _refuse_to_replace(model: Model, out: Path) -> None:
    """Raise OutputError if `out` holds `model`, even with overwrite=true."""
    with suppress(InputError):
        if compute_model_id(load_model(out)) == compute_model_id(model):
            raise OutputError(
                f"{out} is the model that made this run, which promote never replaces. Choose another --out."
            )


def _normalise_name(name: str) -> str:
    return " ".join(unicodedata.normalize("NFC", str(name)).split())
