"""The quality section: each sample's markers against the reference's, from marker_quality.parquet."""

from __future__ import annotations

import base64
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pyarrow.parquet as pq

from dgcytof.io.result_files import MARKER_QUALITY
from dgcytof.report.cohort import Cohort
from dgcytof.report.figure import COLOUR_BAR, Figure, Json, Variant, escape_label, round_values, shorten_label
from dgcytof.report.palette import BLUE, MUTED_COLOUR, STATUS_COLOURS, TEXT_COLOUR
from dgcytof.stages.alignment.marker_profiles import BIN_COUNT, choose_bins, compute_histograms

if TYPE_CHECKING:
    from dgcytof.io.stored_results import StoredResults

MAX_HISTOGRAMS = 16_000
_PAGE_ROWS = 25
_ROW_PIXELS = 19
_MAX_SHIFT = 2
_REFERENCE_CELLS = 8000
# In ascending order of severity.
_STATE_SYMBOLS = {"corrected": "circle-open", "shifted": "triangle-up", "swapped": "diamond", "dead": "x"}


@dataclass(frozen=True)
class MarkerQuality:
    """The listed samples, of `sample_count` in all. Each array is samples x markers, and `histograms` x bins.

    `states` are "" where nothing was found. `partners` index the marker of a swap, and are -1 elsewhere.
    """

    sample_count: int
    names: list[str]
    is_withheld: np.ndarray
    states: np.ndarray
    partners: np.ndarray
    shifts: np.ndarray
    histograms: np.ndarray


def read_marker_quality(
    results: StoredResults, cohort: Cohort, max_histograms: int = MAX_HISTOGRAMS
) -> MarkerQuality | None:
    """Return the samples that have cells: in their order if they fit one page, or else the worst first.

    Return None if there is none, or if the results predate the table.
    """
    path = results.directory / MARKER_QUALITY
    if not path.exists():
        return None
    table = pq.ParquetFile(path).read(["state", "swapped_with", "shift", "histogram"])
    shape = -1, len(cohort.markers)
    column = table["histogram"].combine_chunks()
    histograms = np.frombuffer(column.buffers()[1], "<u2", len(column) * BIN_COUNT).reshape(*shape, BIN_COUNT)
    rows = np.flatnonzero(histograms[:, 0].any(axis=1))  # The table's samples are the first of samples.csv.
    if not len(rows):
        return None

    def encode_column(name: str, levels: list[str]) -> np.ndarray:
        encoded = table[name].combine_chunks().dictionary_encode()
        codes = np.array([*map(levels.index, encoded.dictionary.to_pylist()), -1])
        return codes[encoded.indices.fill_null(-1).to_numpy()].reshape(shape)

    severities = encode_column("state", list(_STATE_SYMBOLS))
    partners = encode_column("swapped_with", [channel.marker for channel in cohort.model.markers])
    shifts = table["shift"].to_numpy().reshape(shape)
    is_withheld, sample_count = cohort.labelled[: len(shifts)] == 0, len(rows)
    if sample_count > _PAGE_ROWS:
        is_faulty = severities.max(axis=1) >= list(_STATE_SYMBOLS).index("swapped")
        keys = np.nan_to_num(abs(shifts)).max(axis=1), severities.max(axis=1), is_withheld, is_faulty
        rows = rows[np.lexsort(-np.array(keys)[:, rows])][: max(max_histograms // shape[1], _PAGE_ROWS)]
    states = np.array([*_STATE_SYMBOLS, ""])[severities[rows]]
    names = [cohort.samples[row] for row in rows]
    return MarkerQuality(
        sample_count, names, is_withheld[rows], states, partners[rows], shifts[rows], histograms[rows]
    )


def build_quality_figure(cohort: Cohort, quality: MarkerQuality) -> Figure:
    """Build a heat map of shifts with a symbol on each finding. Its variants are pages of samples."""
    markers, row_count = [escape_label(name) for name in cohort.markers], len(quality.names)
    notes = quality.states.tolist()
    for row, column in np.argwhere(quality.partners >= 0):
        notes[row][column] = f"swapped with {markers[quality.partners[row, column]]}"
    heatmap = {
        "type": "heatmap",
        "z": round_values(quality.shifts),
        "text": notes,
        "zmin": -_MAX_SHIFT,
        "zmax": _MAX_SHIFT,
        "colorscale": [
            [0, "#3d97cc"],
            [0.42, "#eaf3f9"],
            [0.5, "#f6f6f6"],
            [0.58, "#fcf1e4"],
            [1, "#e8842f"],
        ],
        "colorbar": COLOUR_BAR | {"len": 150, "title": {"text": "Shift (arcsinh)", "side": "right"}},
        "xgap": 1,
        "ygap": 1,
        "hoverongaps": False,
        "hovertemplate": "%{y}<br>%{x}: %{z:+.2f} <b>%{text}</b><extra></extra>",
    }
    traces: list[Json] = [heatmap]
    for state, symbol in reversed(_STATE_SYMBOLS.items()):
        rows, columns = np.nonzero(quality.states == state)
        is_fault = state in ("dead", "swapped")
        style = {
            "symbol": symbol,
            "size": 13 if is_fault else 7,
            "color": "#b00020" if is_fault else TEXT_COLOUR,
        }
        hover = {
            "text": [notes[row][column] for row, column in zip(rows, columns, strict=True)],
            "hovertemplate": "%{y}<br>%{x}: <b>%{text}</b><extra></extra>",
        }
        if len(rows):
            points = {"type": "scatter", "mode": "markers", "x": columns.tolist(), "y": rows.tolist()}
            traces.append(
                points | {"name": state, "marker": style} | (hover if is_fault else {"hoverinfo": "skip"})
            )
    labels = [
        f"{shorten_label(name)}{' <b>(withheld)</b>' * is_withheld} "
        for name, is_withheld in zip(quality.names, quality.is_withheld.tolist(), strict=True)
    ]
    axis, page_rows = {"showgrid": False, "fixedrange": True}, min(row_count, _PAGE_ROWS)
    layout = {
        "height": max(_ROW_PIXELS * page_rows, 150) + 140,
        "showlegend": len(traces) > 1,
        "legend": {"orientation": "h", "x": 0, "y": 0, "yanchor": "top"},
        "xaxis": axis
        | {"side": "top", "tickangle": -50, "range": [-0.5, len(markers) - 0.5]}
        | {
            "tickvals": list(range(len(markers))),
            "ticktext": [shorten_label(name) for name in cohort.markers],
        },
        "yaxis": axis | {"tickvals": list(range(row_count)), "ticktext": labels},
    }
    variants = {
        f"{start + 1} to {min(start + page_rows, row_count)}": Variant(
            layout={"yaxis": {"range": [start + page_rows - 0.5, start - 0.5]}}
        )
        for start in range(0, row_count, page_rows)
    }
    return Figure(traces, layout, variants=variants)


def serialize_densities(cohort: Cohort, quality: MarkerQuality) -> Json:
    """Return the data for page/quality.js. Each bin is a byte: 255 times the square root of its share."""
    reference = cohort.model.reference
    bins = choose_bins(reference.values.min(axis=0), reference.values.max(axis=0))
    values, weights = reference.values[:_REFERENCE_CELLS], reference.weight[:_REFERENCE_CELLS]

    def encode(counts: np.ndarray) -> str:
        shares = counts.astype(np.float32) / counts.sum(axis=-1, keepdims=True, dtype=np.float32)
        return base64.b64encode(np.rint(255 * np.sqrt(shares)).astype(np.uint8).tobytes()).decode()

    scores = np.nan_to_num(abs(quality.shifts)) + 100 * np.isin(quality.states, ("dead", "swapped"))
    return {
        "bin_count": BIN_COUNT,
        "first_centres": round_values(bins.start + bins.width / 2, 4),
        "bin_widths": round_values(bins.width, 4),
        "samples": encode(quality.histograms),
        "reference": encode(compute_histograms(values, bins, weights)),
        "partners": {
            f"{row},{column}": int(quality.partners[row, column])
            for row, column in np.argwhere(quality.partners >= 0)
        },
        "worst": list(divmod(int(scores.argmax()), len(cohort.markers))),
        "colours": {"sample": STATUS_COLOURS["novel"], "reference": MUTED_COLOUR, "partner": BLUE},
    }
