"""`annotate` names a file whose events carry several barcodes."""

import numpy as np
import pytest

import dgcytof
from benchmarks.preprocess.pools import PoolDesign, simulate_pool
from dgcytof.export.fcs import write_fcs
from dgcytof.io.fcs.source import open_fcs


@pytest.mark.parametrize("absent_count", [0, 19])
def test_only_a_pool_of_samples_is_called_barcoded(study, model, tmp_path, caplog, absent_count):
    source = open_fcs(study.files[0])
    barcodes = simulate_pool(PoolDesign(absent_count=absent_count), 1000, seed=0).counts
    names = [f"Pd{mass}Di" for mass in (102, 104, 105, 106, 108, 110)]
    columns = [column for column, channel in enumerate(source.channels) if channel.name not in names]
    write_fcs(
        tmp_path / "tube.fcs",
        np.column_stack([source.read_stored(0, 1000)[:, columns], barcodes]),
        [source.channels[column].name for column in columns] + names,
        [source.channels[column].label for column in columns] + [""] * len(names),
    )
    overrides = ["discovery.enabled=false", "report.enabled=false", "device=cpu"]
    dgcytof.annotate(tmp_path / "tube.fcs", model, overrides=overrides)
    assert ("tube: still barcoded" in caplog.text) == (absent_count == 0)
