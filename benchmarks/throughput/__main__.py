"""`python -m benchmarks.throughput [key=value ...]`, with the keys of config.yaml."""

from __future__ import annotations

import platform
import re
import sys
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from hydra import compose, initialize_config_dir

from benchmarks.common.tables import Row, format_table, format_tables, load_tables, save_tables
from benchmarks.throughput import devices, in_process, ratios, scaling
from benchmarks.throughput.installation import Installation
from benchmarks.throughput.plot import save_plot
from benchmarks.throughput.workspace import Workspace
from dgcytof import __version__
from dgcytof.conf.settings import count_usable_cores

RATIO_STUDIES = {
    "whole_job": ratios.measure_whole_job,
    "file_count": ratios.measure_file_count,
    "parquet": ratios.measure_parquet,
    "first_run": ratios.measure_first_run,
    "tuned_script": partial(ratios.measure_script, "tuned_script", "at least 3.5"),
    "tuned_script_with_log": partial(ratios.measure_script, "tuned_script_with_log", ""),
    "plain_script": partial(ratios.measure_script, "plain_script", ""),
    "other_version": ratios.measure_other_version,
}
STUDIES = RATIO_STUDIES | {
    "memory": partial(scaling.measure_cohort_sizes, "memory"),
    "cells": partial(scaling.measure_cohort_sizes, "cells"),
    "markers": scaling.measure_markers,
    "workers": scaling.measure_workers,
    "calibration": in_process.measure_calibration,
    "host": in_process.measure_host,
    "prepare": devices.prepare_inputs,
    "agreement": devices.measure_agreement,
    "on_device": in_process.measure_on_device,
    "devices": devices.measure_devices,
    "small_files": devices.measure_small_files,
}


def join_ratio_tables(tables: Mapping[str, list[Row]]) -> dict[str, list[Row]]:
    """Return `tables` with the rows of all RATIO_STUDIES in one table, `ratios`."""
    ratio_rows = [row for name in RATIO_STUDIES for row in tables.get(name, ())]
    others = {name: rows for name, rows in tables.items() if name not in RATIO_STUDIES}
    return ({"ratios": ratio_rows} if ratio_rows else {}) | others


def update_page(path: Path, tables: Mapping[str, list[Row]]) -> None:
    def replace_table(match: re.Match[str]) -> str:
        name = match[1]
        return f"<!-- {name} -->\n{format_table(tables[name])}<!-- end -->" if name in tables else match[0]

    path.write_text(
        re.sub(r"<!-- (\w+) -->\n.*?<!-- end -->", replace_table, path.read_text(), flags=re.DOTALL)
    )


def main(overrides: Sequence[str]) -> None:
    with initialize_config_dir(str(Path(__file__).parent.resolve()), version_base=None):
        config = compose("config", list(overrides))
    if unknown := set(config.studies) - set(STUDIES):
        raise SystemExit(f"No such study: {', '.join(sorted(unknown))}. Choose from {', '.join(STUDIES)}.")
    installation, stem = Installation(Workspace(config), config.pythonpath), Path(config.out, "throughput")
    machine = {
        "dgcytof": config.pythonpath or __version__,
        "Cores": count_usable_cores(),
        "OS": platform.platform(),
    }
    measured: dict[str, list[Row]] = {}
    for name in config.studies:
        for row in STUDIES[name](installation):
            measured.setdefault(name, []).append(row)
            save_tables(stem, {"machine": [machine], name: measured[name]})
            print(f"{name}: {format_table([row]).splitlines()[-1]}", file=sys.stderr, flush=True)
    if measured:
        print(format_tables(join_ratio_tables(measured)), flush=True)
        tables = join_ratio_tables(load_tables(stem))
        stem.with_suffix(".md").write_text(format_tables(tables))
        save_plot(tables, stem.with_suffix(".png"))
        if config.page:
            update_page(Path(config.page), tables)


if __name__ == "__main__":
    main(sys.argv[1:])
