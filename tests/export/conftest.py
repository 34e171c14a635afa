import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dgcytof.core.samples import Sample
from dgcytof.export.labelled import LabelledSample
from dgcytof.io.fcs.source import open_fcs


@pytest.fixture
def labelled_file(tmp_path):
    """A factory of a LabelledSample with random results for an FCS file, and of its population codes."""

    def make(path, populations=("B", "T", "NK"), **options):
        source = open_fcs(path)
        codes = np.random.default_rng(0).integers(0, len(populations) + 1, source.events)
        names = pa.array([None, *populations], pa.string()).take(codes)
        cells = tmp_path / "cells.parquet"
        pq.write_table(pa.table({"population": names}), cells, row_group_size=7000)
        sample = Sample("one", source, (0,), "counts")
        channels = tuple(channel.name for channel in source.channels)
        return LabelledSample(sample, cells, tuple(populations), channels, 5.0, **options), codes

    return make
