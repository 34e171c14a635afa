"""The main job on a simulated study, scored against the simulator's ground truth."""

from __future__ import annotations

import logging
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from dgcytof.backends import select_backend
from dgcytof.conf.settings import Settings
from dgcytof.core.cells import NONE
from dgcytof.core.errors import OutputError
from dgcytof.io.gates.reference import read_reference
from dgcytof.io.manifest import read_manifest
from dgcytof.io.model_file import save_model
from dgcytof.io.output_directory import OutputDirectory, list_files, open_output_directory
from dgcytof.io.run_signature import build_run_signature
from dgcytof.results import Results
from dgcytof.simulate import Study, write_study
from dgcytof.stages.metrics import find_best_cluster
from dgcytof.workflows.annotate import annotate
from dgcytof.workflows.evaluate.held_out import read_label_codes
from dgcytof.workflows.evaluate.scores import FOUND_F1
from dgcytof.workflows.train import train

logger = logging.getLogger(__name__)

STUDY, MODEL, RESULTS = "study", "model", "results"


@dataclass(frozen=True, repr=False)
class Demo:
    """The study, its results, and how they compare with the truth.

    `accuracy` is that of `population` on the cells of the reference's populations. `cluster` is the one
    that best recovers the planted population, with `f1`.
    """

    study: Study
    results: Results
    accuracy: float
    planted_cells: int
    cluster: str | None
    f1: float

    @property
    def found(self) -> bool:
        return self.f1 > FOUND_F1

    @property
    def ok(self) -> bool:
        return not self.results.failed

    @property
    def headline(self) -> dict[str, float]:
        return {"right": self.accuracy, "planted_f1": self.f1}

    def __repr__(self) -> str:
        lines = [
            "",
            "Against the simulator's truth:",
            f"  {self.accuracy:.2%} of the cells of the gated populations got the right one.",
            f"  {self.planted_cells:,} {self.study.planted} cells were planted, which the reference lacks.",
        ]
        if self.found:
            description = self.results.clusters.set_index("cluster").loc[self.cluster, "description"]
            lines.append(
                f"  Found the planted population as {self.cluster}, with F1 {self.f1:.3f}: {description}."
            )
        else:
            lines.append(f"  The planted population was not found: the best cluster has F1 {self.f1:.3f}.")
        return "\n".join(lines)


def demo(out: Path, settings: Settings) -> Demo:
    backend = select_backend(settings.device, thread_count=settings.workers)
    with open_output_directory(out, "demo", settings.overwrite) as output:
        has_results = _check_results_directory(output)
        staging = output.staging_directory
        study = write_study(
            staging / STUDY, **vars(settings.demo), seed=settings.seed, workers=settings.workers
        )
        names = [*list_files(staging), MODEL]
        output.check_replaceable(names)  # The study is also the demo's input, so it must be as simulated.
        output.begin(build_run_signature(settings), names)
        gate_files = [out / path.relative_to(staging) for path in sorted(study.reference.iterdir())]
        output.commit()
        study = study.relocate(out / STUDY)
        logger.info("Simulated a gated reference and %d FCS files in %s.", len(study.files), out / STUDY)

        logger.info("\n$ dgcytof train %s --out %s", study.reference, out / MODEL)
        model = train(read_reference(gate_files, settings), None, settings, backend)
        save_model(model, staging / MODEL)
        output.commit(keep_existing=True)

        logger.info(
            "\n$ dgcytof annotate %s --model %s --samples %s --out %s",
            *(study.cohort, out / MODEL, study.sheet, out / RESULTS),
        )
        settings = replace(settings, overwrite=settings.overwrite or has_results)
        return _score_results(study, annotate(study.files, model, out / RESULTS, settings, sheet=study.sheet))


def _check_results_directory(output: OutputDirectory) -> bool:
    """Return whether `results/` holds a run on the simulated cohort. Raise OutputError for any other run."""
    manifest = read_manifest(output.path / RESULTS, "annotate")
    run = manifest.committed or manifest.pending
    if run and any(f"{STUDY}/cohort/{name}.fcs" not in output.manifest.files for name in run.identities):
        raise OutputError(
            f"{output.path / RESULTS}: holds results for samples that the demo did not simulate, so not even "
            "overwrite=true replaces them. Choose another --out."
        )
    return run is not None


def _score_results(study: Study, results: Results) -> Demo:
    clusters = tuple(results.clusters["cluster"])
    codes = read_label_codes(results, population=study.populations, cluster=clusters)
    truth = np.concatenate([study.truth[name] for name in results.run["samples"]])
    is_planted = truth == study.populations.index(study.planted)
    cluster, f1 = find_best_cluster(is_planted, codes["cluster"])
    accuracy = float(np.mean((codes["population"] == truth)[(truth >= 0) & ~is_planted]))
    return Demo(
        study, results, accuracy, int(is_planted.sum()), clusters[cluster] if cluster != NONE else None, f1
    )
