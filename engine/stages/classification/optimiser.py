"""Fit the network's parameters with Torch's autograd and AdamW."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils import prune
from torch.optim.adamw import adamw

from dgcytof.conf.method import NetworkSettings
from dgcytof.core.model import Network
from dgcytof.network import GateNetwork
from dgcytof.stages.classification.batch_sampler import BatchSampler

STEP_SHIFT_RATE, STEP_SCALE_RATE = 1.2, 3.0
"""Multiples of the learning rate. A step starts near its gate's edge, so it mostly has to sharpen."""
PRUNING_TIMES = np.linspace(0.3, 0.7, 9)
"""Fractions of the training at which weights are pruned."""

_options_lock = threading.Lock()
_original_options: list[tuple[int, str]] = []
"""The caller's thread count and precision, once for each thread that is inside `_configure_torch`."""


def optimise_network(
    initial: Network,
    sampler: BatchSampler,
    batch_count: int,
    settings: NetworkSettings,
    seed: int,
    device: str,
    report_progress: Callable[[float], None] | None,
) -> Network:
    with _configure_torch():
        module = GateNetwork(initial, settings.dropout).to(device)
        generator = torch.Generator(device).manual_seed(seed)
        _run_training_loop(module, sampler, batch_count, settings, generator, report_progress)
    return module.export_arrays()


@contextmanager
def _configure_torch() -> Iterator[None]:
    """Use one thread, which is repeatable and fastest at this size; no TF32; and no slow subnormals."""
    with _options_lock:
        current = torch.get_num_threads(), torch.get_float32_matmul_precision()
        _original_options.append(_original_options[0] if _original_options else current)
        torch.set_num_threads(1)
        torch.set_float32_matmul_precision("highest")
    torch.set_flush_denormal(True)
    try:
        with torch.enable_grad():
            yield
    finally:
        torch.set_flush_denormal(False)
        with _options_lock:
            thread_count, precision = _original_options.pop()
            torch.set_num_threads(thread_count)  # OpenMP keeps this for each thread.
            if not _original_options:
                torch.set_float32_matmul_precision(precision)


class _ParameterGroup:
    """AdamW's state for `parameters`, whose learning rate is multiplied by `rate`.

    It calls Torch's functional form, since any `torch.optim.Optimizer` imports Dynamo, which takes a second.
    """

    def __init__(self, parameters: list[Tensor], rate: float, weight_decay: float = 0.0) -> None:
        self._parameters, self._rate, self._weight_decay = parameters, rate, weight_decay
        self._moments = [[torch.zeros_like(item) for item in parameters] for _ in range(2)]
        self._step_counts = [item.new_zeros(()) for item in parameters]

    def apply_gradients(self, learning_rate: float) -> None:
        """Take one step, and clear the gradients."""
        gradients: list[Any] = [item.grad for item in self._parameters]
        with torch.no_grad():
            adamw(
                *(self._parameters, gradients, self._moments[0], self._moments[1], [], self._step_counts),
                fused=True,
                amsgrad=False,
                beta1=0.9,
                beta2=0.99,
                lr=self._rate * learning_rate,
                weight_decay=self._weight_decay,
                eps=1e-8,
                maximize=False,
            )
        for item in self._parameters:
            item.grad = None


def _run_training_loop(
    module: GateNetwork,
    sampler: BatchSampler,
    batch_count: int,
    settings: NetworkSettings,
    generator: torch.Generator,
    report_progress: Callable[[float], None] | None,
) -> None:
    weights = [layer.weight for layer in module.layers]
    groups = [
        _ParameterGroup(weights, 1, settings.weight_decay),
        _ParameterGroup([layer.bias for layer in module.layers], 1),
        _ParameterGroup([module.step_shift], STEP_SHIFT_RATE),
        _ParameterGroup([module.step_log_scale], STEP_SCALE_RATE),
    ]
    logit_offsets = torch.as_tensor(sampler.logit_offsets, device=generator.device)
    marker_of_input = torch.nn.functional.one_hot(module.marker).float()
    pruning_batches = set((PRUNING_TIMES * batch_count).astype(int)) if settings.keep_weights < 1 else set()
    prunable = [(layer, "weight") for layer in module.layers]
    batches = (
        batch
        for group in sampler.iter_batch_groups(batch_count)
        for batch in zip(*(torch.as_tensor(array, device=generator.device) for array in group), strict=True)
    )

    for index, (values, targets) in enumerate(batches):
        if index in pruning_batches:
            amount = 1 - settings.keep_weights ** (1 / len(pruning_batches))
            prune.global_unstructured(prunable, prune.L1Unstructured, amount=amount)
        losses = -((module(values, generator) + logit_offsets).log_softmax(1) * targets).sum(1)
        if settings.tolerance:  # The generalised cross-entropy, (1 - p ** tolerance) / tolerance.
            losses = -(-settings.tolerance * losses).expm1() / settings.tolerance
        loss = losses.mean()
        if settings.marker_penalty:
            norms = (weights[0].square().sum(0) @ marker_of_input + 1e-9).sqrt()
            loss = loss + settings.marker_penalty * norms.sum()
        if settings.l1:
            loss = loss + settings.l1 * sum(weight.abs().sum() for weight in weights)
        if settings.l2:
            loss = loss + settings.l2 * sum(weight.square().sum() for weight in weights)
        loss.backward()
        for group in groups:
            group.apply_gradients(_get_learning_rate(settings, index / batch_count))
        if report_progress:
            report_progress(1 / batch_count)
    for layer, name in prunable if pruning_batches else ():
        prune.remove(layer, name)


def _get_learning_rate(settings: NetworkSettings, fraction_done: float) -> float:
    if settings.one_cycle:
        return settings.learning_rate * min(10 * fraction_done + 0.02, (1 - fraction_done) / 0.9)
    return settings.learning_rate * min(1, (1 - fraction_done) / 0.05)
