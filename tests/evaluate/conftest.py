import pandas as pd
import pytest

from dgcytof.simulate import POPULATIONS, marker_channels, simulate_cells


@pytest.fixture(scope="session")
def gated():
    """A table of 3,000 simulated cells in four samples, a tenth of them ungated. Do not change it."""
    counts, truth = simulate_cells(3000, markers=13, seed=1, planted=0, ungated=0.1)
    table = pd.DataFrame(counts, columns=[channel.marker for channel in marker_channels(13)])
    table["label"] = pd.Categorical.from_codes(truth, POPULATIONS).astype(object)
    table["sample"] = [f"s{row % 4}" for row in range(len(table))]
    return table


@pytest.fixture
def quick():
    """Settings that train in a tenth of a second, in this process."""
    return {
        "method.network.batches": 60,
        "method.network.steps": 0,
        "workers": 1,
        "device": "cpu",
        "discovery.enabled": False,
        "report.enabled": False,
    }


@pytest.fixture
def trainings(monkeypatch):
    """The cells that each network was trained on, from now on."""
    from dgcytof.stages.classification import training

    seen, original = [], training.train_network

    def record(values, *arguments, **keywords):
        seen.append(values)
        return original(values, *arguments, **keywords)

    monkeypatch.setattr(training, "train_network", record)
    return seen
