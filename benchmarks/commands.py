"""Time every command, and the same call in Python, each in a new process. Print a Markdown table.

    python -m benchmarks.commands [--sizes small large] [--only annotate] [--interfaces command]

The inputs are simulated with a seed and a panel that no other benchmark or test uses.
"""

from __future__ import annotations

import argparse
import os
import shlex
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

from benchmarks.common.tables import format_table
from benchmarks.common.timing import build_environment
from benchmarks.preprocess.speed import Workspace
from dgcytof.simulate import POPULATIONS, marker_channels, write_study
from dgcytof.simulate.blood import compute_median_counts

SEED, MARKERS = 71, 37
INTERFACES = ("command", "Python")


@dataclass(frozen=True)
class Size:
    files: int
    cells: int
    reference: int

    def __str__(self) -> str:
        return f"{self.files} files of {self.cells:,} events, and {self.reference:,} gated cells"


SIZES = {"small": Size(4, 5_000, 5_000), "large": Size(10, 1_000_000, 300_000)}


@dataclass(frozen=True)
class Step:
    """`command` is a command's arguments, and `python` the same as a script. Either may be None."""

    name: str
    command: str | None
    python: str | None
    depends_on_size: bool = True
    prerequisites: tuple[str, ...] = ()


ANNOTATE = "annotate ../cohort --model model --samples ../samples.csv"
CALL_ANNOTATE = "dgcytof.annotate('../cohort', 'model', {!r}, samples='../samples.csv', overrides={})"
LABELS_ONLY = "discovery.enabled=false report.enabled=false"
SWEEP = f"{LABELS_ONLY} batch=auto,none"
READ = "table = dgcytof.read('../cohort/donor_01.fcs')"
TUNE = "tune.particles=2 tune.rounds=1 tune.folds=2 tune.repeats=1 tune.random_search=false"
MODEL, RESULTS = ("train",), ("train", "annotate")


def create_annotate_step(
    name: str, out: str, settings: str = "", prerequisites: tuple[str, ...] = MODEL
) -> Step:
    command, call = f"{ANNOTATE} --out {out} {settings}", CALL_ANNOTATE.format(out, settings.split())
    return Step(name, command, call, prerequisites=prerequisites)


STEPS = (
    Step("--help, or the import", "--help", "", depends_on_size=False),
    Step("settings", "settings method=paper", None, depends_on_size=False),
    Step("doctor", "doctor", "dgcytof.doctor()", depends_on_size=False),
    Step("demo", "demo --out demo", "dgcytof.demo('demo')", depends_on_size=False),
    Step(
        "preprocess, all three steps",
        "preprocess ../raw --key ../key.csv --spillover ../spillover.csv --out prepared",
        "dgcytof.preprocess('../raw', 'prepared', key='../key.csv', spillover='../spillover.csv')",
    ),
    Step("inspect", "inspect ../cohort", "print(dgcytof.inspect('../cohort'))"),
    Step("train", "train ../reference --out model", "dgcytof.train('../reference', 'model')"),
    Step("inspect MODEL", "inspect model", "print(dgcytof.inspect('model'))", prerequisites=MODEL),
    Step(
        "train --table",
        "train ../cohort --table ../table.csv --out table_model",
        "dgcytof.train('../cohort', 'table_model', table='../table.csv')",
    ),
    Step(
        "train --without",
        "train model --without CD19 --out smaller",
        "dgcytof.train('model', 'smaller', without=['CD19'])",
        prerequisites=MODEL,
    ),
    Step(
        "cluster",
        "cluster ../cohort --samples ../samples.csv --out clustered",
        "dgcytof.cluster('../cohort', 'clustered', samples='../samples.csv')",
    ),
    create_annotate_step("annotate", "results"),
    create_annotate_step("annotate, finished already", "results", prerequisites=RESULTS),
    create_annotate_step("annotate, labels only", "labels", LABELS_ONLY),
    create_annotate_step("annotate, labels and FCS", "exported", f"{LABELS_ONLY} export=fcs"),
    Step(
        "annotate, labels only, 2 jobs",
        f"{ANNOTATE} --out sweep --multirun {SWEEP}",
        f"dgcytof.sweep('annotate', '../cohort', 'model', 'sweep', overrides={SWEEP.split()})",
        prerequisites=MODEL,
    ),
    Step(
        "compare",
        "compare results --by condition --out comparison",
        "dgcytof.compare('results', 'condition', 'comparison')",
        prerequisites=RESULTS,
    ),
    Step(
        "promote",
        "promote results --names novel_1=NKT --out promoted",
        "dgcytof.promote('results', {'novel_1': 'NKT'}, 'promoted')",
        prerequisites=RESULTS,
    ),
    Step("evaluate", "evaluate ../reference --out scores", "dgcytof.evaluate('../reference', 'scores')"),
    Step(
        "tune, 2 trials",
        f"tune ../reference --out search {TUNE}",
        f"dgcytof.tune('../reference', 'search', overrides={TUNE.split()})",
    ),
    Step("read(one file)", None, READ),
    Step("load_model", None, "dgcytof.load_model('model')", prerequisites=MODEL),
    Step(
        "Results.cells(one sample)",
        None,
        "dgcytof.Results('results').cells('donor_01')",
        prerequisites=RESULTS,
    ),
    Step("Results.figures", None, "dgcytof.Results('results').figures()", prerequisites=RESULTS),
    Step(
        "annotate(DataFrame of one file), labels only",
        None,
        f"{READ}; dgcytof.annotate(table, 'model', overrides={LABELS_ONLY.split()})",
        prerequisites=MODEL,
    ),
    Step(
        "annotate(AnnData of one file), labels only",
        None,
        f"import anndata; {READ}; "
        f"dgcytof.annotate(anndata.AnnData(table), 'model', overrides={LABELS_ONLY.split()})",
        prerequisites=MODEL,
    ),
)
WARM_UP_STEPS = (
    Step("warm-up", "demo --out warm demo.samples=2 demo.cells=5000 method.network.batches=200", None),
    Step("warm-up", "preprocess ../raw --key ../key.csv --spillover ../spillover.csv --out warm_files", None),
)


def time_step(step: Step, interface: str, directory: Path) -> str:
    """Return the elapsed seconds as a table's cell. A step that fails prints its errors."""
    code = step.command if interface == "command" else step.python
    if code is None:
        return ""
    arguments = (
        ["-m", "dgcytof", *shlex.split(code)] if interface == "command" else ["-c", f"import dgcytof; {code}"]
    )
    directory.mkdir(exist_ok=True)
    os.sync()  # Or the kernel would write the previous step's output to disk during this one.
    start = time.perf_counter()
    process = subprocess.run(
        [sys.executable, *arguments], cwd=directory, capture_output=True, text=True, env=build_environment()
    )
    cell = "failed" if process.returncode else f"{time.perf_counter() - start:.2f}"
    print(f"{step.name} ({interface}): {cell} {process.stderr * bool(process.returncode)}", file=sys.stderr)
    return cell


def write_inputs(directory: Path, size: Size, with_pool: bool) -> None:
    """Write a study, a marker table of its populations, and a barcoded pool with as many events."""
    write_study(
        directory,
        samples=size.files,
        cells=size.cells,
        reference_cells=size.reference,
        markers=MARKERS,
        seed=SEED,
    )
    levels = np.arcsinh(compute_median_counts(MARKERS) / 5)
    table = np.select([levels > 3, levels < 1], ["+", "-"], "")
    markers = [channel.marker for channel in marker_channels(MARKERS)]
    pd.DataFrame(table, POPULATIONS, markers).to_csv(directory / "table.csv", index_label="population")
    if with_pool:
        Workspace(directory).write_pool(size.files * size.cells)


def time_size(
    size: Size, steps: list[Step], interfaces: Sequence[str], warm_up: bool
) -> list[dict[str, str]]:
    """Return each interface's cells by step."""
    with TemporaryDirectory(prefix="dgcytof-commands-") as scratch:
        directory = Path(scratch)
        write_inputs(directory, size, warm_up or any(step.name.startswith("preprocess") for step in steps))
        for step in WARM_UP_STEPS * warm_up:  # Fills Numba's cache.
            time_step(step, "command", directory / "warm-up")
        return [
            {step.name: time_step(step, interface, directory / interface) for step in steps}
            for interface in interfaces
        ]


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--interfaces", nargs="+", choices=INTERFACES, default=list(INTERFACES))
    parser.add_argument("--only", nargs="+", default=[""], help="steps whose names begin with one of these")
    parser.add_argument("--cold", action="store_true", help="do not fill Numba's cache first")
    options = parser.parse_args(arguments)
    selected = [step for step in STEPS if step.name.startswith(tuple(options.only))]
    steps = [
        step
        for step in STEPS
        if step in selected or any(step.name in other.prerequisites for other in selected)
    ]
    columns: dict[str, dict[str, str]] = {}
    for index, name in enumerate(options.sizes):
        print(f"{name}: {SIZES[name]}", file=sys.stderr)
        size_steps = [step for step in steps if step.depends_on_size or not index]
        times = time_size(SIZES[name], size_steps, options.interfaces, not (index or options.cold))
        columns |= {f"{name}: {item}": cells for item, cells in zip(options.interfaces, times, strict=True)}

    rows = []
    for step in steps:
        call, comma, remark = step.name.partition(", ")
        times_by_column = {heading: cells.get(step.name) for heading, cells in columns.items()}
        rows.append({"Seconds": f"`{call}`{comma}{remark}", **times_by_column})
    print(format_table(rows), end="")
    print(
        f"\nAll have {MARKERS} markers.",
        " ".join(f"{name.title()}: {SIZES[name]}." for name in options.sizes),
    )
    return any("failed" in column.values() for column in columns.values())


if __name__ == "__main__":
    sys.exit(main())
