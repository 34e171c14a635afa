"""Time reading a FlowJo workspace as a reference beside FlowKit's gating alone, and compare their labels.

The workspace has 30 polygons in four levels, on compensated biex axes. Their edges cut through dense cells,
and their stored counts are taken on a 256 x 256 grid, as FlowJo's are.

python -m benchmarks.workspaces [--cells 5000 1000000]
"""

from __future__ import annotations

import argparse
import logging
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import flowkit
import numpy as np
from matplotlib.path import Path as Polygon

from benchmarks.common.tables import format_table
from benchmarks.common.timing import measure_min_seconds
from dgcytof.conf.settings import Settings
from dgcytof.export.fcs import write_fcs
from dgcytof.io.gates.reference import read_reference

DEPTH = 4
DETECTORS = [f"FL{number}-A" for number in range(1, 17)]
SPILLOVER = np.eye(len(DETECTORS)) + 0.1 * np.eye(len(DETECTORS), k=1)
BIEX = flowkit.transforms.WSPBiexTransform(width=-100, max_value=262144)
POLYGONS = {
    "low": np.array([(-900, -900), (700, -900), (1500, 2e5), (-900, 2e5)]),
    "high": np.array([(800, -900), (2e5, -900), (2e5, 2e5), (1700, 2e5)]),
}
NAMESPACES = {"gating": "gating", "transforms": "transformations", "data-type": "datatypes"}


def convert_to_bins(values: np.ndarray) -> np.ndarray:
    return np.round(BIEX.apply(values) / 16)


def build_populations(bins: np.ndarray, prefix: str = "", depth: int = 0) -> str:
    """Return the XML of the gates below a parent, whose events lie in `bins`."""
    columns, populations = slice(2 * depth, 2 * depth + 2), ""
    for name, vertices in POLYGONS.items() if depth < DEPTH else ():
        inside = bins[Polygon(convert_to_bins(vertices)).contains_points(bins[:, columns])]
        content = "".join(
            f'<gating:dimension><data-type:fcs-dimension data-type:name="Comp-{detector}"/>'
            "</gating:dimension>"
            for detector in DETECTORS[columns]
        )
        for vertex in vertices:
            coordinates = "".join(f'<gating:coordinate data-type:value="{value}"/>' for value in vertex)
            content += f"<gating:vertex>{coordinates}</gating:vertex>"
        populations += f"""<Population name="{prefix}{name}" owningGroup="" count="{len(inside)}">
            <Gate><gating:PolygonGate>{content}</gating:PolygonGate></Gate>
            {build_populations(inside, f"{prefix}{name} ", depth + 1)}</Population>"""
    return f"<Subpopulations>{populations}</Subpopulations>"


def write_workspace(directory: Path, cell_count: int) -> Path:
    random, shape = np.random.default_rng(0), (cell_count, len(DETECTORS))
    values = random.normal(0, 150, shape) + (random.random(shape) < 0.5) * random.lognormal(8, 1, shape)
    labels = [f"CD{number}" for number in range(1, len(DETECTORS) + 1)]
    write_fcs(directory / "a.fcs", (values @ SPILLOVER).astype(np.float32), DETECTORS, labels)
    parameters = [f'<data-type:parameter data-type:name="{name}"/>' for name in DETECTORS]
    matrix = f"<data-type:parameters>{''.join(parameters)}</data-type:parameters>"
    for detector, row in zip(DETECTORS, SPILLOVER, strict=True):
        coefficients = "".join(
            f'<transforms:coefficient data-type:parameter="{name}" transforms:value="{value}"/>'
            for name, value in zip(DETECTORS, row, strict=True)
        )
        matrix += (
            f'<transforms:spillover data-type:parameter="{detector}">{coefficients}</transforms:spillover>'
        )
    scale = {"length": 256, "maxRange": 262144, "neg": 0, "width": BIEX.width, "pos": BIEX.positive}
    attributes = " ".join(f'transforms:{key}="{value}"' for key, value in scale.items())
    axes = "".join(f"<transforms:biex {attributes}>{parameter}</transforms:biex>" for parameter in parameters)
    namespaces = " ".join(
        f'xmlns:{prefix}="http://www.isac-net.org/std/Gating-ML/v2.0/{name}"'
        for prefix, name in NAMESPACES.items()
    )
    path = directory / "study.wsp"
    path.write_text(f"""<Workspace flowJoVersion="10.9.0" {namespaces}><Groups/><SampleList><Sample>
        <DataSet uri="file:a.fcs" sampleID="1"/>
        <transforms:spilloverMatrix name="M" prefix="Comp-" suffix="" spectral="0">{matrix}
        </transforms:spilloverMatrix><Transformations>{axes}</Transformations><Keywords/>
        <SampleNode name="a.fcs" count="{cell_count}" sampleID="1">
        {build_populations(convert_to_bins(values[:, : 2 * DEPTH]))}
        </SampleNode></Sample></SampleList></Workspace>""")
    return path


def gate_with_flowkit(path: Path) -> Any:
    strategy = flowkit.parse_wsp(str(path))["samples"]["a.fcs"]["gating_strategy"]
    return strategy.gate_sample(
        flowkit.Sample(str(path.with_name("a.fcs")), sample_id="a.fcs"), cache_events=True
    )


def measure_workspace(directory: Path, cell_count: int) -> dict[str, Any]:
    path, results = write_workspace(directory, cell_count), {}
    seconds = measure_min_seconds(
        {
            "FlowKit, ms": lambda: results.update(flowkit=gate_with_flowkit(path)),
            "dgcytof, ms": lambda: results.update(dgcytof=read_reference([path], Settings())),
        },
        2,
    )
    reference, expected = results["dgcytof"], np.full(cell_count, -1)
    for code, name in enumerate(reference.populations):
        expected[results["flowkit"].get_gate_membership(name)] = code
    return {
        "Cells": cell_count,
        **{name: round(1000 * value) for name, value in seconds.items()},
        "Labels that differ": int(np.count_nonzero(reference.label != expected)),
    }


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cells", type=int, nargs="+", default=[5000, 1_000_000])
    with tempfile.TemporaryDirectory() as directory:
        cell_counts = parser.parse_args(arguments).cells
        print(format_table([measure_workspace(Path(directory), count) for count in cell_counts]))


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    main()
