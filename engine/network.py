"""The network's one definition. Training runs it under autograd, and the kernels are tested against it."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor, nn

from dgcytof.core.model import Network


class GateNetwork(nn.Module):
    """A multilayer perceptron over z-scores and learned steps, initialised from a stored `Network`.

    An input with `limit == 1` is a step: training moves it by `step_shift` and scales it by
    `exp(step_log_scale)`. The z-scores stay fixed, since a learned scale would cancel the weight penalties.
    """

    def __init__(self, network: Network, dropout: float = 0.0) -> None:
        super().__init__()
        self.marker = nn.Buffer(torch.tensor(network.marker, dtype=torch.int64))
        self.gain, self.offset, self.limit = (
            nn.Buffer(torch.tensor(array)) for array in (network.gain, network.offset, network.limit)
        )
        self.is_step = nn.Buffer((self.limit == 1).float())
        self.step_shift = nn.Parameter(torch.zeros_like(self.gain))
        self.step_log_scale = nn.Parameter(torch.zeros_like(self.gain))
        self.dropout = dropout
        self.layers = nn.ModuleList()
        for weight, bias in zip(network.weights, network.biases, strict=True):
            layer = nn.Linear(*weight.shape, device="meta")
            layer.weight, layer.bias = (
                nn.Parameter(torch.tensor(array.T.copy())) for array in (weight, bias)
            )
            self.layers.append(layer)

    def forward(self, values: Tensor, generator: torch.Generator | None = None) -> Tensor:
        """Return the logits of `values` (cells x markers). Dropout applies only with a `generator`."""
        gain, offset = self._compute_input_scaling()
        units = torch.addcmul(offset, values.index_select(1, self.marker), gain) / self.limit
        units = nn.functional.hardtanh(units) * self.limit  # Its gradient is much cheaper than that of clamp.
        *hidden_layers, output_layer = self.layers
        for layer in hidden_layers:
            units = layer(units).relu()
            if self.dropout and generator is not None:  # nn.Dropout's global generator is shared by threads.
                is_kept = torch.rand(units.shape, generator=generator, device=units.device) >= self.dropout
                units = units * is_kept / (1 - self.dropout)
        return output_layer(units)

    def export_arrays(self) -> Network:
        """Return the stored form, with the steps' shifts and scales folded into `gain` and `offset`."""
        gain, offset = self._compute_input_scaling()
        return Network(
            marker=_to_numpy(self.marker).astype(np.int32),
            gain=_to_numpy(gain),
            offset=_to_numpy(offset),
            limit=_to_numpy(self.limit),
            weights=tuple(_to_numpy(layer.weight.T) for layer in self.layers),
            biases=tuple(_to_numpy(layer.bias) for layer in self.layers),
        )

    def _compute_input_scaling(self) -> tuple[Tensor, Tensor]:
        scale = (self.step_log_scale * self.is_step).exp()
        return self.gain * scale, torch.addcmul(self.offset, self.step_shift, self.is_step) * scale


def _to_numpy(tensor: Tensor) -> np.ndarray:
    return tensor.detach().cpu().numpy().copy(order="C")


def compute_logits(network: Network, values: np.ndarray) -> np.ndarray:
    """Run a stored network on host cells x markers."""
    module = GateNetwork(network)
    with torch.no_grad():
        return np.concatenate([_to_numpy(module(batch)) for batch in torch.tensor(values).split(2**14)])
