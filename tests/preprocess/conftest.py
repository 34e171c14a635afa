from types import SimpleNamespace

import pytest

from benchmarks.preprocess import acquisitions


@pytest.fixture(scope="session")
def pool(tmp_path_factory):
    """A 20-plex pool with drift and EQ Four beads, its key and its spillover matrix. Do not change it."""
    directory, acquisition = tmp_path_factory.mktemp("pool"), acquisitions.simulate_acquisition(12_000)
    return SimpleNamespace(
        **acquisition._asdict(),
        path=acquisitions.write_acquisition(directory / "pool.fcs", acquisition.events, cyt="Helios"),
        key=acquisitions.write_key(directory / "key.csv", acquisition.codes),
        matrix=acquisitions.write_matrix(directory / "matrix.csv"),
    )
