"""One of the paper's two data sets, with its split and the cache of finished parts."""

from __future__ import annotations

import hashlib
import json
import logging
import re
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.metrics.cluster import contingency_matrix

from benchmarks.common.source_digest import compute_source_digest, get_package_directories
from dgcytof.backends import Backend
from dgcytof.conf.compose import compose
from dgcytof.conf.settings import Settings
from dgcytof.core.cells import NONE
from dgcytof.core.model import Model
from dgcytof.core.samples import Reference
from dgcytof.io.atomic_write import atomic_path
from dgcytof.io.gates.reference import read_reference
from dgcytof.io.model_file import load_model, save_model
from dgcytof.io.stored import read_stored_values
from dgcytof.stages.metrics import compute_agreement
from dgcytof.workflows.fit import fit_model

logger = logging.getLogger(__name__)

NON_MARKER_COLUMNS = ("file_number", "event_number", "individual")
"""Columns of the full Levine_32dim file."""


def read_public_set(path: Path) -> Reference:
    """A labelled table, or a full set as FCS: there labels are numbers, named by a table beside the file."""
    cells = read_stored_values(path).drop(columns=list(NON_MARKER_COLUMNS), errors="ignore")
    if pd.api.types.is_numeric_dtype(cells["label"]):
        table = path.with_name(f"population_names_{re.sub('_notransform$', '', path.stem)}.txt")
        names = {code: f"{code:.0f}" for code in cells["label"].dropna().unique()}
        if table.exists():
            names |= dict(pd.read_csv(table, sep="\t")[["label", "population"]].to_numpy())
        cells["label"] = cells["label"].map(names)
    return read_reference([cells], Settings())


def score_partition(truth: np.ndarray, clusters: np.ndarray) -> dict[str, float]:
    """As in Tables 4 and 5: F counts pairs of cells, and noise is one cluster."""
    scores = compute_agreement(contingency_matrix(truth, clusters))
    return {"F": scores.pair_f, "ARI": scores.ari, "FMI": scores.fmi, "V": scores.v_measure}


@dataclass(frozen=True)
class Study:
    """`name` is CyTOF1 or CyTOF2. `overrides` apply to every model that is trained."""

    name: str
    reference: Reference
    backend: Backend
    out: Path
    seed: int = 0
    cells: int = 10_000
    overrides: tuple[str, ...] = ()

    @cached_property
    def directory(self) -> Path:
        """Named by the data, the options and dgcytof's source, so that no stale part is reused."""
        digest = hashlib.sha256(self.reference.values.tobytes() + self.reference.label.tobytes())
        options = (self.reference.populations, self.backend.name, self.seed, self.cells, self.overrides)
        digest.update(repr((options, compute_source_digest(get_package_directories()))).encode())
        return self.out / "parts" / f"{self.name}-{digest.hexdigest()[:10]}"

    @cached_property
    def gated(self) -> np.ndarray:
        """The rows of the gated cells, shuffled."""
        return np.random.default_rng(self.seed).permutation(np.flatnonzero(self.reference.label != NONE))

    @cached_property
    def ungated(self) -> np.ndarray:
        return np.flatnonzero(self.reference.label == NONE)

    def read_clock(self) -> float:
        """Core-seconds on the CPU, which count every thread and no other program. Else wall time."""
        return time.process_time() if self.backend.name == "cpu" else time.perf_counter()

    def split_rows(self, folds: int, held_out: int) -> tuple[np.ndarray, np.ndarray]:
        """Gated rows for training and for testing. Each population is divided evenly among the folds."""
        fold = np.empty(len(self.gated), int)
        fold[np.argsort(self.reference.label[self.gated], kind="stable")] = np.arange(len(fold)) % folds
        return self.gated[fold != held_out], self.gated[fold == held_out]

    def build_settings(self, method: str, *overrides: str) -> Settings:
        selected = [f"method={method}", f"seed={self.seed}", f"device={self.backend.name}"]
        return compose([*selected, *self.overrides, *overrides])

    def get_model(self, method: str, rows: np.ndarray, without: int | None = None) -> Model:
        """The model of those rows, less the population `without`. It is trained once for all the parts."""
        settings, reference = self.build_settings(method), self.reference
        key = hashlib.sha256(rows.tobytes() + repr((settings.method, without)).encode()).hexdigest()[:10]
        path = self.directory / f"model-{method}-{key}"
        if not path.exists():
            rows = rows[reference.label[rows] != without]
            label = reference.label[rows]
            subset = replace(
                reference,
                values=reference.values[rows],
                label=label if without is None else label - (label > without),
                sample=reference.sample[rows],
                populations=tuple(name for code, name in enumerate(reference.populations) if code != without),
            )
            path.parent.mkdir(parents=True, exist_ok=True)
            save_model(fit_model(subset, settings, self.backend), path)
        return load_model(path)

    def get_cached(self, part: str, measure: Callable[..., Any], *arguments: Any) -> Any:
        """`measure(self, *arguments)` as JSON data, from the cache if it has been measured before."""
        path = self.directory / f"{part}.json"
        if not path.exists():
            started = time.process_time()
            result = measure(self, *arguments)
            with atomic_path(path) as temporary:
                temporary.write_text(json.dumps(result, default=lambda array: array.tolist()))
            logger.info("%s, %s: %.0f core-seconds", self.name, part, time.process_time() - started)
        return json.loads(path.read_text())
