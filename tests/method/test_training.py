"""The network's module, its teacher, and what training can learn."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch

from dgcytof.conf.method import NetworkSettings
from dgcytof.core.model import Network
from dgcytof.network import GateNetwork, compute_logits
from dgcytof.stages.classification.teacher import fit_teacher
from dgcytof.stages.classification.training import train_network

QUICK = NetworkSettings(batches=400, batch_size=128)


def draw_quadrants(count, seed):
    cells = np.random.default_rng(seed).uniform(0, 5, (count, 6)).astype(np.float32)
    return cells, (cells[:, 0] > 1.7) + 2 * (cells[:, 3] > 3.1)


def test_the_stored_network_gives_the_trained_modules_logits():
    cells, classes = draw_quadrants(500, 0)
    module = GateNetwork(train_network(cells, classes, 4, replace(QUICK, hidden=[9, 5], batches=5), 0))
    with torch.no_grad():
        for parameter in (module.step_shift, module.step_log_scale):
            parameter.normal_(generator=torch.Generator().manual_seed(0))
        expected = module(torch.tensor(cells)).numpy()
    np.testing.assert_allclose(compute_logits(module.export_arrays(), cells), expected, atol=1e-5)


def test_the_teachers_first_cuts_are_the_gates():
    markers, levels = fit_teacher(*draw_quadrants(3000, 0), 4, 3000, np.random.default_rng(0)).find_cuts(2)
    assert dict(zip(markers, levels, strict=True)) == pytest.approx({0: 1.7, 3: 3.1}, abs=0.03)


def test_cells_that_no_cut_parts_give_none():
    teacher = fit_teacher(np.ones((60, 2), np.float32), np.arange(60) % 2, 2, 60, np.random.default_rng(0))
    assert len(teacher.find_cuts(4)[0]) == 0


def test_a_teacher_is_reused_only_for_the_same_cells_and_classes():
    cells, classes = draw_quadrants(300, 0)
    first, again, relabelled, moved = (
        fit_teacher(*arguments, 4, 300, np.random.default_rng(0))
        for arguments in (
            (cells, classes),
            (cells.copy(), classes),
            (cells, 3 - classes),
            (cells + 1, classes),
        )
    )
    assert again is first
    assert np.mean(relabelled.predict_probabilities(cells).argmax(1) == 3 - classes) > 0.99
    assert np.mean(moved.predict_probabilities(cells + 1).argmax(1) == classes) > 0.99


def test_concurrent_trainings_restore_the_options_of_torch():
    before = torch.get_num_threads()
    torch.set_float32_matmul_precision("high")
    try:
        with ThreadPoolExecutor(1) as thread:
            arguments = *draw_quadrants(300, 0), 4
            other = thread.submit(train_network, *arguments, replace(QUICK, batches=100), 0)
            train_network(*arguments, replace(QUICK, batches=50), 0)
            other.result()
        assert (torch.get_num_threads(), torch.get_float32_matmul_precision()) == (before, "high")
    finally:
        torch.set_float32_matmul_precision("highest")


def test_steps_learn_sharp_gates_repeatably(backend):
    networks = [
        train_network(*draw_quadrants(3000, 0), 5, QUICK, seed, backend.torch_device) for seed in (0, 0, 1)
    ]
    cells, truth = draw_quadrants(5000, 1)
    first, again, other = (compute_logits(network, cells) for network in networks)
    assert np.mean(first.argmax(1) == truth) > 0.995
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)


def test_default_training_keeps_gates_that_touch_sharp():
    network = train_network(*draw_quadrants(3000, 0), 5, NetworkSettings(), 0)
    cells, truth = draw_quadrants(5000, 1)
    assert np.mean(compute_logits(network, cells).argmax(1) == truth) > 0.995


def test_markers_that_only_one_donor_correlates_with_a_gate_are_not_relied_on():
    rng = np.random.default_rng(0)

    def draw_donor(sign):
        classes = rng.integers(2, size=4000)
        gate, others = 1 + 1.5 * classes + rng.uniform(-0.7, 0.7, 4000), 3 + sign * (classes - 0.5)
        return np.float32(np.c_[gate, rng.normal(others[:, None], 0.5, (4000, 12))]), classes

    reference, (cells, truth) = draw_donor(1), draw_donor(-1)
    taught, untaught = (
        np.mean(compute_logits(train_network(*reference, 2, settings, 0), cells).argmax(1) == truth)
        for settings in (NetworkSettings(), NetworkSettings(synthetic=0, steps=0))
    )
    assert taught > 0.95 and untaught < 0.8


def test_pruning_and_dropout_leave_a_network_that_works():
    settings = NetworkSettings(hidden=[64, 32], steps=0, synthetic=0, batches=500, batch_size=128, l1=1e-4)
    network = train_network(
        *draw_quadrants(3000, 0), 4, replace(settings, keep_weights=0.05, dropout=0.05), 0
    )
    weights = np.concatenate([layer.ravel() for layer in network.weights])
    cells, truth = draw_quadrants(2000, 1)
    assert 0.02 < np.mean(weights != 0) <= 0.05
    assert np.mean(compute_logits(network, cells).argmax(1) == truth) > 0.95


@pytest.mark.parametrize("dropout", [0.1, 0.5])
def test_dropout_drops_its_share_and_keeps_the_mean(backend, dropout):
    one, device = np.ones(1, np.float32), backend.torch_device
    layers = (np.ones((1, 3), np.float32), np.eye(3, dtype=np.float32)), (np.zeros(3, np.float32),) * 2
    module = GateNetwork(Network(np.zeros(1, int), one, 0 * one, 5 * one, *layers), dropout).to(device)
    units = module(torch.ones((40_001, 1), device=device), torch.Generator(device).manual_seed(0))
    assert (units == 0).float().mean().item() == pytest.approx(dropout, abs=0.005)
    assert units.mean().item() == pytest.approx(1, abs=0.01)
