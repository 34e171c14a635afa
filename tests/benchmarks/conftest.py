import numpy as np
import pandas as pd
import pytest

from dgcytof.simulate import POPULATIONS, marker_channels, shift_batch, simulate_cells


def simulate_table(cell_count, seed, is_shifted=False):
    """Return counts of the simulator's first 13 markers. One population is 30% of the cells."""
    counts, truth = simulate_cells(cell_count, 13, seed, planted=0.3, variation=1)
    counts = shift_batch(counts) if is_shifted else counts
    cells = pd.DataFrame(counts, columns=[channel.marker for channel in marker_channels(13)])
    return cells.assign(label=np.array(POPULATIONS)[truth])


@pytest.fixture(scope="session")
def simulated_data(tmp_path_factory):
    """A directory with small simulated tables under the names of three public sets."""
    directory = tmp_path_factory.mktemp("data")
    (directory / "labelled").mkdir()
    donors = [simulate_table(3500, seed).assign(sample=f"H{seed}") for seed in (1, 2)]
    for name, cells in (("levine32", pd.concat(donors)), ("levine13", simulate_table(7000, 3))):
        cells.iloc[:, :13] = np.arcsinh(cells.iloc[:, :13] / 5)
        cells.to_parquet(directory / f"labelled/{name}.parquet", index=False)
    samples = [
        simulate_table(1000, number, number == 4).assign(
            sample=f"sample0{number}", batch=f"batch{1 + number // 4}"
        )
        for number in range(1, 5)
    ]
    pd.concat(samples).to_parquet(directory / "labelled/multicenter.parquet", index=False)
    return directory
