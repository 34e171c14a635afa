"""A sample as an FCS file whose last channel is `population`."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np

from dgcytof.core.samples import Source
from dgcytof.export import fcs
from dgcytof.export.fcs_keywords import (
    build_modification_keywords,
    conform_keywords,
    derive_keywords,
    update_keywords,
)
from dgcytof.export.labelled import LabelledSample
from dgcytof.io.atomic_write import atomic_path
from dgcytof.io.fcs.concatenation import SubsetSource
from dgcytof.io.fcs.header import get_population_keyword, parse_count, read_header
from dgcytof.io.fcs.layout import Layout
from dgcytof.io.fcs.source import FcsSource
from dgcytof.io.rescaled_source import RescaledSource
from dgcytof.io.result_files import make_unique_names

CHANNEL = "population"
_RENAMED_CHANNEL = "population_previous"


def write_labelled_fcs(path: Path, labelled: LabelledSample) -> None:
    """An FCS input is copied byte for byte. Tables and corrected values are written as float32."""
    source = labelled.sample.source
    is_subset = isinstance(source, SubsetSource)
    while isinstance(source, RescaledSource | SubsetSource):
        source = source.source
    if isinstance(source, FcsSource) and source.layout.record_size and not (labelled.corrected or is_subset):
        _copy_with_codes(path, labelled, source)
    else:
        _write_values(path, labelled, source)


def _copy_with_codes(path: Path, labelled: LabelledSample, source: FcsSource) -> None:
    header, layout = read_header(source.path, source.offset), source.layout
    kind = header.get_value("$DATATYPE").strip().upper() or layout.datatypes[0]
    stored = _encode_codes(len(labelled.populations), kind, layout)
    number = len(source.channels) + 1
    changes = _build_channel_keywords(header.keywords, number, labelled.populations)
    changes |= _repair_ranges(header.keywords, labelled, source)
    was_modified = header.get_value("$ORIGINALITY").strip().lower() == "datamodified"
    is_subset = parse_count(header.get_value("$TOT")) not in (None, source.events)
    changes |= build_modification_keywords("DataModified" if was_modified or is_subset else "Appended")
    changes |= {
        "$TOT": str(source.events),
        "$MODE": "L",
        "$DATATYPE": kind,
        f"$P{number}B": str(stored.itemsize * (1 if kind == "A" else 8)),
        f"$P{number}E": "0,0",
        # Readers mask integers to the bits of the range, and some only take a power of two.
        f"$P{number}R": str(2 ** len(labelled.populations).bit_length()),
    }
    keywords = conform_keywords(_add_channel(header.pairs, changes), header.version)

    record = np.dtype([("event", f"V{layout.record_size}"), ("code", stored.dtype)])
    start = fcs.compute_data_start(keywords)
    with atomic_path(path) as temporary, temporary.open("wb") as file:
        file.seek(start)
        for rows, codes in labelled.iter_codes():
            chunk = np.empty(len(rows), record)
            chunk["event"] = source.read_records(rows.start, rows.stop).view(record["event"])[:, 0]
            chunk["code"] = stored[codes]
            file.write(chunk.view(np.uint8).data)
        fcs.write_header_and_text(file, header.version, keywords, start)


def _encode_codes(population_count: int, kind: str, layout: Layout) -> np.ndarray:
    """Return one item per population code, encoded in the file's own number format."""
    codes = np.arange(population_count + 1)
    if kind == "A":
        return np.array([b"%0*d" % (len(str(population_count)), code) for code in codes])
    if kind == "I":
        # As wide as the other channels, since readers are fastest and most reliable with one width.
        width = max(*layout.widths, math.ceil(population_count.bit_length() / 8))
        stored = codes.astype(">u8").view(np.uint8).reshape(-1, 8)[:, -width:]
    else:
        width = 4 if kind == "F" else 8
        stored = codes.astype(f">f{width}").view(np.uint8).reshape(-1, width)
    if layout.byte_order != ">":
        stored = stored[:, [1, 0, 3, 2]] if layout.byte_order == "pdp" and width == 4 else stored[:, ::-1]
    return np.ascontiguousarray(stored).view(f"V{width}")[:, 0]


def _repair_ranges(keywords: dict[str, str], labelled: LabelledSample, source: FcsSource) -> dict[str, str]:
    """Return a replacement for each missing or non-finite `$PnR`, which other readers reject."""

    def is_finite(text: str) -> bool:
        try:
            return math.isfinite(float(text))
        except ValueError:
            return False

    keys = (f"$P{column + 1}R" for column in range(len(source.channels)))
    invalid_columns = {key: column for column, key in enumerate(keys) if not is_finite(keywords.get(key, ""))}
    if not invalid_columns:
        return {}
    maxima = np.zeros(len(source.channels))
    for rows, _ in labelled.iter_codes():
        maxima = np.maximum(maxima, fcs.compute_finite_maxima(source.read_stored(rows.start, rows.stop)))
    return {key: str(fcs.compute_channel_range(maxima[column])) for key, column in invalid_columns.items()}


def _write_values(path: Path, labelled: LabelledSample, original: Source) -> None:
    channels = labelled.sample.source.channels
    columns = range(len(channels))
    names = make_unique_names((channel.name for channel in channels), ())
    if isinstance(original, FcsSource):
        pairs = list(derive_keywords(read_header(original.path, original.offset).pairs).items())
    else:
        pairs = [(f"$P{number}N", name) for number, name in enumerate(names, 1)]
        pairs += [(f"$P{number}S", c.label or c.name) for number, c in enumerate(channels, 1)]
        pairs += build_modification_keywords("DataModified").items()
    uppercase_keywords = {key.upper(): value for key, value in pairs}
    keywords = _add_channel(
        pairs, _build_channel_keywords(uppercase_keywords, len(columns) + 1, labelled.populations)
    )

    @cache
    def compute_finite_limits() -> tuple[np.ndarray, np.ndarray]:
        chunks = (labelled.read_values(rows, columns, finite=False) for rows, _ in labelled.iter_codes())
        extremes = [(fcs.compute_finite_maxima(-chunk), fcs.compute_finite_maxima(chunk)) for chunk in chunks]
        negated_minima, maxima = np.max(extremes, axis=0)
        return -negated_minima, maxima

    def read_chunk(rows: range) -> np.ndarray:
        values = labelled.read_values(rows, columns, finite=False)
        if labelled.corrected and not np.isfinite(values).all():
            # A larger substitute for infinity would set `$PnR`, and with it the axes of other programs.
            return np.where(np.isnan(values), 0, values).clip(*compute_finite_limits())
        return values

    events = (np.column_stack([read_chunk(rows), codes]) for rows, codes in labelled.iter_codes())
    fcs.write_fcs(path, events, [*names, CHANNEL], keywords=keywords)


def _build_channel_keywords(
    keywords: dict[str, str], number: int, populations: Sequence[str]
) -> dict[str, str]:
    """Return keywords that add channel `number`, name its codes, and rename any channel of that name."""
    changes = {"$PAR": str(number), f"$P{number}N": CHANNEL, f"$P{number}S": CHANNEL}
    changes |= {get_population_keyword(number, str(code)): name for code, name in enumerate(populations, 1)}
    for letter in "NS":
        names = {key: keywords.get(key, "").strip() for key in (f"$P{n}{letter}" for n in range(1, number))}
        clashing_keys = [key for key, name in names.items() if name.lower() == CHANNEL]
        changes |= zip(
            clashing_keys,
            make_unique_names([_RENAMED_CHANNEL] * len(clashing_keys), names.values()),
            strict=True,
        )
    return changes


def _add_channel(pairs: Sequence[tuple[str, str]], changes: dict[str, str]) -> dict[str, str]:
    """Apply `changes`, which add the channel numbered `$PAR`, to the keyword `pairs`.

    Programs that drop channels can leave their keywords behind, and those must not describe the new one.
    """
    number = changes["$PAR"]
    stale = re.compile(rf"\$P{number}\D.*|" + get_population_keyword(number, r"\d+"))
    return update_keywords((pair for pair in pairs if not stale.fullmatch(pair[0].upper())), changes)
