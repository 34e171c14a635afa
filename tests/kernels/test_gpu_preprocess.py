"""A whole preprocess run on the GPU gives the CPU's results."""

import numpy as np
import pandas as pd
import pytest

import dgcytof
from benchmarks.preprocess import acquisitions
from benchmarks.preprocess.pools import PoolDesign
from dgcytof.backends import selection
from dgcytof.export.fcs import write_fcs
from dgcytof.io.fcs.source import open_fcs

if selection.find_gpu_unavailable_reason():
    pytest.skip("needs a CUDA GPU", allow_module_level=True)

pytestmark = pytest.mark.gpu


def test_the_gpu_normalises_debarcodes_and_compensates_as_the_cpu_does(tmp_path):
    design = PoolDesign(absent_count=17)
    acquisition = acquisitions.simulate_acquisition(71, bead_fraction=0.4, design=design)
    acquisition.events[5, 3] = np.nan
    masses = *acquisitions.BARCODE_MASSES, 140, 142, 143, 151, 153, 191
    columns = [0, *(2 + acquisitions.MASSES.index(mass) for mass in masses)]
    path = tmp_path / "pool.fcs"
    write_fcs(path, acquisition.events[:, columns], [acquisitions.NAMES[column] for column in columns])
    options = {
        "beads": "eq4",
        "key": acquisitions.write_key(tmp_path / "key.csv", acquisition.codes),
        "spillover": pd.DataFrame([[1, 0.03, 0.01], [0.02, 1, 0.04]], ["Nd142", "Nd143"], [142, 143, 144]),
        "overrides": ["preprocess.bead_window=5", "chunk_size=50", "report.enabled=false"],
    }
    actual, expected = (dgcytof.preprocess(path, device=device, **options) for device in ("cuda", "cpu"))

    assert expected.sample_count == 3 and all(
        map(expected.removed.get, ["not finite", "bead", "bead doublet"])
    )
    tables = [pd.read_parquet(result.directory / "events/pool.parquet") for result in (actual, expected)]
    # The devices differ in arcsinh and in fused multiply-add.
    pd.testing.assert_frame_equal(*tables, atol=1e-5)
    for name in expected.samples["file_name"]:
        values = [open_fcs(result.fcs / name).read_stored(0, 71) for result in (actual, expected)]
        np.testing.assert_allclose(*values, atol=2e-3)
