"""Running `preprocess` and reading what it wrote."""

from pathlib import Path

import flowio
import pandas as pd

import dgcytof


def run_preprocess(inputs, out=None, **options):
    return dgcytof.preprocess(inputs, out, **{"report": {"enabled": False}, "device": "cpu", **options})


def read_events(result, stem):
    return pd.read_parquet(result.directory / "events" / f"{stem}.parquet")


def read_with_flowio(path):
    return flowio.FlowData(str(path)).as_array(preprocess=False)


def read_output_bytes(directory: Path):
    paths = (path for path in directory.rglob("*.*") if path.is_file() and ".dgcytof" not in path.parts)
    return {path.relative_to(directory): path.read_bytes() for path in paths}
