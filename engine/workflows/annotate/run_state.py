"""An annotate run's relation to its output directory: resume, extend, keep exports, and commit."""

from __future__ import annotations

import json
import logging
import os
import platform
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from dgcytof.conf.fields import iter_leaves
from dgcytof.conf.settings import Settings
from dgcytof.core.errors import InputError, OutputError, SettingsError
from dgcytof.core.message_formatting import format_count, format_list
from dgcytof.core.model import Model
from dgcytof.core.progress import StageTimer
from dgcytof.core.samples import Sample
from dgcytof.core.version import __version__
from dgcytof.io import result_files
from dgcytof.io.model_file import compute_model_id, load_model
from dgcytof.io.output_directory import OutputDirectory, list_files
from dgcytof.io.run_signature import build_run_signature, compute_digest
from dgcytof.io.stored_results import read_run
from dgcytof.stages.alignment.correction import Correction

logger = logging.getLogger(__name__)

_UNSIGNED_SETTINGS = (
    "export",
    "export_corrected",
    "method",
    "evaluate",
    "tune",
    "demo",
    "cluster",
    "compare",
    "preprocess",
)
_LIBRARIES = ("numpy", "numba", "pyarrow", "scipy", "torch", "cupy", "cudf", "cuml", "dask", "dask_cuda")


class RunState:
    """`previous` is the run.json of the finished run that this one extends, or empty if there is none.

    `settings` are those given, with any exports that must be brought up to date. `corrections`, by sample
    name, replace the fitted ones.
    """

    def __init__(
        self,
        output: OutputDirectory,
        model: Model,
        samples: Sequence[Sample],
        settings: Settings,
        corrections: Mapping[str, Correction | None] | None = None,
    ) -> None:
        self.output, self.model, self.samples = output, model, samples
        self.corrections = corrections
        signature = build_run_signature(settings, samples, _UNSIGNED_SETTINGS, model=compute_model_id(model))
        # run.json stores the parameters under dotted keys.
        self.signature = replace(signature, parameters=dict(iter_leaves(signature.parameters)))
        self.previous: dict[str, Any] = {}
        if not settings.overwrite:
            with suppress(InputError):
                self.previous = read_run(output.path)
        fingerprints = self.signature.fingerprints
        cohort = [
            (sample.name, fingerprints[sample.name], list(sample.details.items())) for sample in samples
        ]
        extras = [asdict(settings.report), sorted(settings.export), settings.export_corrected]
        self._request = {"samples": compute_digest(cohort), "extras": compute_digest(extras)}
        self._is_same_cohort = bool(
            self.previous
            and self.previous["request"]["samples"] == self._request["samples"]
            and not self.previous["failed"]
        )
        self.settings = self._inherit_exports(settings)

    @property
    def is_complete(self) -> bool:
        """Whether the output directory already holds every requested result."""
        committed = self.output.manifest.committed
        return (
            self._is_same_cohort
            and self.previous["request"] == self._request
            and committed is not None
            and self.signature.find_conflict(committed, is_committed=True) is None
            and all((self.output.path / name).exists() for name in self.previous["files"])
        )

    def begin(self, sheets: Sequence[Any]) -> None:
        """Check the output directory against this run. `sheets` are further inputs, as paths or tables."""
        self._check_report_columns()
        output, earlier = self.output, self.output.manifest.pending or self.output.manifest.committed
        entries = sorted(name for name in os.listdir(output.path) if not name.startswith("."))
        if entries and not (earlier or self.settings.overwrite):
            raise OutputError(
                f"{output.path}: this directory holds other files, such as {entries[0]}. Choose a new "
                "directory for --out, or add overwrite=true to write beside them."
            )
        exports = [*self.settings.export, "medians"] if self.settings.export else []
        names = [*result_files.NAMES, *(result_files.EXPORTS[kind] for kind in exports)]
        names += [result_files.REPORT] * self.settings.report.enabled
        if result_files.MODEL not in output.manifest.files:
            with suppress(InputError):  # The input model may lie where its copy goes.
                if (
                    compute_model_id(load_model(output.path / result_files.MODEL))
                    == self.signature.parameters["model"]
                ):
                    names.remove(result_files.MODEL)
        sources = [*(sample.source.path for sample in self.samples), *sheets]
        output.begin(
            self.signature, names, {Path(path) for path in sources if isinstance(path, str | os.PathLike)}
        )
        if earlier and not self.settings.overwrite:
            self._log_continuation(earlier.fingerprints)

    def compute_sample_keys(self) -> dict[str, str]:
        """Digest, for each sample, everything that its labels depend on but the device and its batch."""
        common = compute_digest(__version__, self.signature.parameters)
        return {
            name: compute_digest(common, name, value) for name, value in self.signature.fingerprints.items()
        }

    def find_reusable_cells(self, sample_name: str, content_digest: str) -> Path | None:
        """Return the previous run's cells file for a sample, if it is unmodified and has this content."""
        sample = self.previous.get("samples", {}).get(sample_name, {})
        if sample.get("content") != content_digest:
            return None
        path = result_files.get_cells_path(self.output.path, sample["stem"])
        return path if self.output.is_unmodified(f"{result_files.CELLS}/{path.name}") else None

    def write_run_file(self, staging: Path, facts: dict[str, Any], timer: StageTimer) -> None:
        """Write run.json with `facts`, after which `Results(staging)` opens."""
        versions = {name: getattr(sys.modules.get(name), "__version__", None) for name in _LIBRARIES}
        libraries = {name: str(version) for name, version in versions.items() if version}
        seconds = timer.seconds | {"total": timer.total}
        run = {
            "format": result_files.FORMAT,
            "format_version": result_files.FORMAT_VERSION,
            "settings": asdict(self.settings) | {"method": self.model.settings["method"]},
            "versions": {"dgcytof": __version__, "python": platform.python_version(), **libraries},
            "seconds": {stage: round(duration, 3) for stage, duration in seconds.items()},
            "recipe": self.signature.parameters,
            "request": self._request,
            **facts,
        }
        # One key per line is readable, and avoids the slow encoder that `indent` selects.
        lines = (f" {json.dumps(key)}: {json.dumps(value)}" for key, value in run.items())
        (staging / result_files.RUN).write_text("{\n" + ",\n".join(lines) + "\n}\n")

    def commit(self, staging: Path, facts: dict[str, Any], timer: StageTimer) -> None:
        """Publish `staging`. Earlier exports and the report stay if they describe the same results."""
        keep_existing = self._is_same_cohort and self.previous["run_id"] == facts["run_id"]
        files = {*list_files(staging), result_files.RUN}
        extras = {
            name for name in set(self.previous.get("files", ())) - files if (self.output.path / name).exists()
        }
        if extras and not keep_existing:
            logger.warning("Out of date, and not requested this time: %s.", format_list(sorted(extras)))
        self.write_run_file(
            staging, facts | {"files": sorted(files | extras if keep_existing else files)}, timer
        )
        identities = {name: self.signature.identities[name] for name in facts["samples"]}
        self.output.signature = replace(self.signature, identities=identities)  # Without the failed samples.
        markers = (result_files.FREQUENCIES, result_files.RUN)
        self.output.commit(staging, markers, keep_existing)

    def _check_report_columns(self) -> None:
        columns = {name for sample in self.samples for name in sample.details}
        columns |= {"batch" for sample in self.samples if sample.batch is not None}
        for name in self.settings.report.columns if self.settings.report.enabled else ():
            if name != "auto" and name not in columns:
                raise SettingsError(
                    f"report.columns: the sample sheet has no column {name!r}. Its columns, apart from file "
                    f"and sample names, are: {format_list(sorted(columns), 30) or 'none'}."
                )

    def _inherit_exports(self, settings: Settings) -> Settings:
        """Other programs may read the earlier exports, so a changed cohort regenerates them."""
        if settings.overwrite:
            return settings
        if self.previous and not settings.export:
            settings = replace(settings, export_corrected=self.previous["settings"]["export_corrected"])
        if self._is_same_cohort and self.previous["versions"]["dgcytof"] == __version__:
            return settings
        entries = {name.partition("/")[0] for name in self.output.manifest.files}
        earlier = [kind for kind, name in result_files.EXPORTS.items() if name in entries]
        return replace(settings, export=list(dict.fromkeys([*settings.export, *earlier])))

    def _log_continuation(self, earlier: dict[str, str]) -> None:
        current = self.signature.fingerprints
        added_count = len(current.keys() - earlier.keys())
        added = f", with {format_count(added_count, 'more sample')}" if added_count else ""
        logger.info("Continuing the earlier run%s.", added)
        if changed := [name for name, value in current.items() if earlier.get(name, value) != value]:
            logger.warning(
                "Changed or copied since that run, and so labelled afresh: %s.", format_list(changed)
            )
