"""The network that Table 3 compares with: DeepCyTOF's classifier, with softplus layers of 12, 6 and 3."""

from itertools import pairwise

import numpy as np
import torch
from torch import nn

HIDDEN = (12, 6, 3)
BATCH_SIZE = 256
# The paper gives no schedule for this network. This is the peak of one cycle.
LEARNING_RATE = 0.02


def predict_classes(
    train: np.ndarray, label: np.ndarray, test: np.ndarray, batches: int, seed: int
) -> np.ndarray:
    """Train on z-scores, and return each test cell's class."""
    torch.manual_seed(seed)
    mean, spread = train.mean(axis=0), train.std(axis=0) + 1e-6
    cells, classes = torch.as_tensor((train - mean) / spread), torch.as_tensor(label, dtype=torch.long)
    layers = [(nn.Linear(*widths), nn.Softplus()) for widths in pairwise((train.shape[1], *HIDDEN))]
    network = nn.Sequential(*sum(layers, ()), nn.Linear(HIDDEN[-1], int(label.max()) + 1))
    optimiser = torch.optim.Adam(network.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, LEARNING_RATE, total_steps=batches)
    for _ in range(batches):
        rows = torch.randint(len(cells), (BATCH_SIZE,))
        optimiser.zero_grad()
        nn.functional.cross_entropy(network(cells[rows]), classes[rows]).backward()
        optimiser.step()
        schedule.step()
    with torch.no_grad():
        return network(torch.as_tensor((test - mean) / spread)).argmax(dim=1).numpy()
