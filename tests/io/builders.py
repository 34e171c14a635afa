"""Small files for the readers' tests, written byte by byte and without the package's own writer."""

from types import SimpleNamespace

import numpy as np

from dgcytof.conf.settings import Settings
from dgcytof.io.cohort import open_samples
from dgcytof.io.metadata.channel_roles import resolve_channels

DATA_START = 4096


def build_fcs_bytes(
    values, names=None, labels=None, *, dtype="<f4", data=None, keywords=(), extra="", **header
):
    """`keywords` replace the usual ones, or remove them with None. `extra` is added to TEXT as it is."""
    values = np.asarray(values)
    events, count = values.shape
    dtype, delimiter = np.dtype(dtype), header.get("delimiter", "/")
    data = values.astype(dtype).tobytes() if data is None else data
    start = DATA_START + 100 * count
    text = {
        "$BEGINDATA": start,
        "$ENDDATA": start + len(data) - 1,
        "$BYTEORD": "4,3,2,1" if dtype.str[0] == ">" else "1,2,3,4",
        "$DATATYPE": {"f4": "F", "f8": "D"}.get(dtype.str[1:], "I"),
        "$MODE": "L",
        "$NEXTDATA": 0,
        "$PAR": count,
        "$TOT": events,
    }
    for number in range(1, count + 1):
        text[f"$P{number}N"] = names[number - 1] if names else f"CD{number}"
        text[f"$P{number}S"] = (labels and labels[number - 1]) or None
        text[f"$P{number}B"] = 8 * dtype.itemsize
        text[f"$P{number}E"] = "0,0"
        text[f"$P{number}R"] = 2 ** min(32, 8 * dtype.itemsize)
    text.update(keywords)
    words = [str(word) for pair in text.items() if pair[1] is not None for word in pair]
    body = delimiter + "".join(word.replace(delimiter, delimiter * 2) + delimiter for word in words) + extra
    encoded = body.encode("utf-8", "surrogateescape")
    span = header.get("span", (text["$BEGINDATA"] or start, text["$ENDDATA"] or start + len(data) - 1))
    offsets = "".join(f"{offset:>8}" for offset in (58, 57 + len(encoded), *span, 0, 0))
    head = f"FCS{header.get('version', '3.1')}    {offsets}".encode()
    return (head + encoded).ljust(start) + data


def write_fcs(path, values, names=None, labels=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(build_fcs_bytes(values, names, labels, **options))
    return path


def make_counts(cells, markers=3, seed=0):
    """Raw intensities in which each marker is bright in about half of the cells."""
    random = np.random.default_rng(seed)
    bright = random.random((cells, markers)) < 0.5
    values = np.where(bright, random.lognormal(5, 0.5, bright.shape), random.exponential(1, bright.shape))
    return values.astype(np.float32)


def make_channels(*names):
    """From `$PnN` or `$PnN|$PnS`."""
    parts = [name.partition("|") for name in names]
    return resolve_channels(tuple(part[0] for part in parts), tuple(part[2] for part in parts))


def make_model_stub(*names):
    """All that the readers need of a model."""
    reference = SimpleNamespace(values=np.full((1, len(names)), 7.0), label=np.zeros(1))
    return SimpleNamespace(
        markers=make_channels(*names), cofactor=5.0, reference=reference, spillover_overrides={}, path=None
    )


def make_model_from_reference(reference):
    return SimpleNamespace(
        markers=reference.markers,
        cofactor=reference.cofactor,
        reference=reference,
        spillover_overrides={},
        path=None,
    )


def open_cohort(inputs, staging, markers=("CD1", "CD2", "CD3"), panel=None, sheet=None, **settings):
    return open_samples(
        inputs, make_model_stub(*markers), Settings(**settings), staging / "staging", panel, sheet
    )


def take_all_events(sample):
    return sample.source.take(np.arange(sample.source.events), sample.columns)


def get_block_values(block, backend):
    data = block.data if isinstance(block.data, np.ndarray) else backend.download(block.data)
    return data[:, block.columns]
