"""The plain baseline: what a capable user would write in an hour, on the CPU or a GPU.

FlowIO reads, NumPy transforms, the paper's network labels 65,536 cells at a time in Torch, the least
confident 5% are calibrated in the linear form, and pandas writes Parquet. On a GPU, Torch computes it all.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import flowio
import numpy as np
import pandas as pd
import torch
from scipy.stats import rankdata

BATCH_SIZE = 65_536
REJECTED_FRACTION = 0.05
COFACTOR = 5


@dataclass(frozen=True)
class ScriptModel:
    channels: list[str]
    populations: list[str]
    network: torch.nn.Module
    mean_ranks: torch.Tensor
    homology: torch.Tensor


def train(
    values: np.ndarray,
    label: np.ndarray,
    channels: list[str],
    populations: list[str],
    batch_count: int = 1000,
) -> ScriptModel:
    """Fit the 128-64-32 network and the rank sums to gated cells on the arcsinh scale."""
    torch.manual_seed(0)
    widths = [values.shape[1], 128, 64, 32]
    hidden = [(torch.nn.Linear(a, b), torch.nn.ReLU(inplace=True)) for a, b in pairwise(widths)]
    network = torch.nn.Sequential(
        *(layer for pair in hidden for layer in pair), torch.nn.Linear(32, len(populations))
    )
    cells, truth = torch.from_numpy(values), torch.from_numpy(label).long()
    optimiser = torch.optim.Adam(network.parameters(), 0.001)
    for rows in torch.randint(len(cells), (batch_count, 256)):
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(network(cells[rows]), truth[rows]).backward()
        optimiser.step()
    sums = torch.zeros(len(populations), values.shape[1]).index_add_(0, truth, compute_unit_ranks(cells))
    sizes = torch.bincount(truth, minlength=len(populations))
    homology = (sums.square().sum(1) - sizes) / (sizes * (sizes - 1))
    return ScriptModel(channels, populations, network, sums / sizes[:, None], homology)


def compute_unit_ranks(cells: torch.Tensor) -> torch.Tensor:
    ranks = (
        compute_ranks_by_sorting(cells)
        if cells.is_cuda
        else torch.from_numpy(rankdata(cells.numpy(), axis=1)).float()
    )
    ranks -= ranks.mean(1, keepdim=True)
    return ranks / ranks.norm(dim=1, keepdim=True)


def compute_ranks_by_sorting(cells: torch.Tensor) -> torch.Tensor:
    """`rankdata` in Torch: ties get the mean of their ranks."""
    ordered = cells.sort(dim=1).values
    return (torch.searchsorted(ordered, cells) + torch.searchsorted(ordered, cells, right=True) + 1) / 2


def calibrate_cells(cells: torch.Tensor, model: ScriptModel) -> torch.Tensor:
    """Return the best correlated population whose homology each cell exceeds, or -1."""
    correlation = compute_unit_ranks(cells) @ model.mean_ranks.to(cells.device).T
    best, population = correlation.where(correlation > model.homology.to(cells.device), -torch.inf).max(1)
    return population.where(best > -torch.inf, -1)


@torch.inference_mode()
def annotate(files: Sequence[Path], model: ScriptModel, out: Path, device: str = "cpu") -> None:
    out.mkdir(parents=True, exist_ok=True)
    network = model.network.to(device)
    for file in files:
        data = flowio.FlowData(str(file))
        columns = [data.pnn_labels.index(name) for name in model.channels]
        counts = data.as_array(preprocess=False).astype(np.float32).take(columns, axis=1)
        cells = torch.from_numpy(counts).to(device).div_(COFACTOR)
        if device == "cpu":
            np.arcsinh(counts, out=counts)  # `cells` shares its memory, and torch.asinh is far slower here.
        else:
            cells.asinh_()
        outputs = [network(batch).softmax(1).max(1) for batch in cells.split(BATCH_SIZE)]
        confidence, population = (torch.cat(column) for column in zip(*outputs, strict=True))

        rejected = confidence.topk(int(REJECTED_FRACTION * len(cells)), largest=False, sorted=False).indices
        population[rejected] = calibrate_cells(cells[rejected], model)

        names = pd.Categorical.from_codes(population.cpu().numpy(), model.populations)
        table = pd.DataFrame({"population": names, "confidence": confidence.cpu().numpy()})
        table.to_parquet(out / f"{file.stem}.parquet")
