"""Arrow arrays as NumPy arrays."""

from typing import Any

import numpy as np


def to_numpy(column: Any, missing: float) -> np.ndarray:
    """Read Arrow's buffers directly, because its own conversion imports pandas."""
    import pyarrow as pa

    if not (pa.types.is_floating(column.type) or pa.types.is_integer(column.type)):
        column = column.cast(pa.float64())
    if not len(column):
        return np.empty(0, np.int8)
    type_code = (
        "f" if pa.types.is_floating(column.type) else "i" if pa.types.is_signed_integer(column.type) else "u"
    )
    validity, data = column.buffers()
    rows = slice(column.offset, column.offset + len(column))
    values = np.frombuffer(data, f"{type_code}{column.type.byte_width}", rows.stop)[rows]
    if column.null_count:
        is_valid = np.unpackbits(np.frombuffer(validity, np.uint8), count=rows.stop, bitorder="little")[rows]
        return np.where(is_valid, values, missing)
    return values
