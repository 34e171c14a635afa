"""Applies a sample's gates to its events, and compares each count with the one that the workspace stores."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from itertools import product
from typing import NamedTuple

import numpy as np

from dgcytof.io.gates.workspace.definitions import Gate, GatePath, SampleGates
from dgcytof.io.gates.workspace.event_values import EventValues, MissingChannelError

BASE_TOLERANCE = 2, 0.01
"""A count may always differ by this many events, or by this fraction of the stored count."""
MAX_EDGE_TOLERANCE = 20, 0.1
"""The most, in the same terms, that the events at the edges of a gate and its ancestors may add to that."""

_AXIS_MARGINS = 1e-4, None, 1.0


class Convention(NamedTuple):
    """What a workspace leaves unsaid about a region, and what varies between FlowJo's versions.

    `unit_factors` multiply each dimension's values. Events beyond an axis are moved to `axis_margin` bins
    inside its end, or stay where they are if that is None. `edge_shift` -1 or 1 shrinks or grows the region
    by one bin.
    """

    unit_factors: tuple[float, ...]
    axis_margin: float | None
    edge_shift: int = 0


class GateEvaluator:
    """Computes `members`, a mask for each gate that can be applied, and `problems`, a cause for each other.

    `bypassed` gates cannot be applied, but their counts show that they exclude nothing. `mismatches` are the
    topmost gates whose count is not reproduced. `missing_channels` were in the gated file, but not this one.
    """

    def __init__(self, sample: SampleGates, events: EventValues) -> None:
        self._gates, self._channel_names, self._events = sample.gates, sample.channel_names, events
        self._conventions: dict[GatePath, Convention] = {}
        self._differences: dict[GatePath, int] = {}
        self._unreproduced: set[GatePath] = set()
        self.problems: dict[GatePath, str] = {}
        self.bypassed: dict[GatePath, str] = {}
        self.mismatches: list[GatePath] = []
        self.missing_channels: set[str] = set()
        self.members = self._apply_gates(checks_counts=True)

    def find_time_gates(self) -> set[GatePath]:
        """Return the gates that are drawn on acquisition time alone."""
        return {
            path
            for path, gate in self._gates.items()
            if gate.dimensions and all(map(self._events.is_time, gate.dimensions))
        }

    def split_by_time(self, populations: Collection[GatePath]) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows that only their acquisition time keeps out of `populations`, and those in them."""
        is_gated = self._unite(self.members, populations)
        dimensions = (dimension for path in self.members for dimension in self._gates[path].dimensions)
        gated_rows = np.flatnonzero(is_gated)
        if not len(gated_rows) or not any(map(self._events.is_time, dimensions)):
            return gated_rows[:0], gated_rows
        self._events.set_time(gated_rows[len(gated_rows) // 2])
        is_gated_at_that_time = self._unite(self._apply_gates(checks_counts=False), populations)
        return np.flatnonzero(is_gated_at_that_time & ~is_gated), gated_rows

    def _unite(self, members: dict[GatePath, np.ndarray], paths: Collection[GatePath]) -> np.ndarray:
        union = np.zeros(self._events.source.events, bool)
        for path in paths:
            union |= members[path]
        return union

    def _apply_gates(self, checks_counts: bool) -> dict[GatePath, np.ndarray]:
        members: dict[GatePath, np.ndarray] = {(): np.ones(self._events.source.events, bool)}
        started = set()

        def apply_gate(path: GatePath) -> bool:
            if path in members or path in started:
                return path in members
            started.add(path)
            gate = self._gates[path]
            dependencies = [path[:-1], *(operand for operand, _ in gate.operands)]
            if failed := [other for other in dependencies if not apply_gate(other)]:
                self.problems.setdefault(path, self.problems.get(failed[0], "it refers to itself"))
                return False
            parent = members[path[:-1]]
            if problem := gate.problem or self._find_missing_channel(gate):
                # A plug-in's gate needs no definition if it kept all its parent's events.
                if (
                    checks_counts
                    and gate.stored_count == np.count_nonzero(parent)
                    and self._has_children(path)
                ):
                    self.bypassed[path] = problem
                if path not in self.bypassed:
                    self.problems[path] = problem
                    return False
                members[path] = parent
            elif gate.operands:
                masks = [members[operand] ^ is_negated for operand, is_negated in gate.operands]
                combined = (np.logical_or if gate.kind == "or" else np.logical_and).reduce(masks)
                members[path] = parent & (combined ^ (gate.kind == "not"))
            else:
                members[path] = self._apply_region(path, parent)
            if checks_counts:
                self._check_count(path, dependencies, members)
            return True

        return {path: members[path] for path in self._gates if apply_gate(path)}

    def _has_children(self, path: GatePath) -> bool:
        return any(other[:-1] == path for other in self._gates)

    def _find_missing_channel(self, gate: Gate) -> str:
        try:
            for dimension in gate.dimensions:
                self._events.get_coordinates(dimension, self._events.list_unit_factors(dimension)[0])
        except MissingChannelError as error:
            self.missing_channels |= self._channel_names.intersection(error.args)
            return f"it depends on {error}, which is not a channel of the file"
        return ""

    def _apply_region(self, path: GatePath, parent: np.ndarray) -> np.ndarray:
        """Apply the first convention that gives the stored count, if any, or else the nearest one."""
        gate, rows = self._gates[path], np.flatnonzero(parent)
        if path in self._conventions or gate.stored_count is None:
            convention = self._conventions.get(path) or next(self._iterate_conventions(gate))
            is_inside = self._test_events(gate, rows, convention)
        else:
            best_difference = np.inf
            for candidate in self._iterate_conventions(gate):
                # A shift is a last resort, for many events of one value at the edge, such as zero counts.
                if candidate.edge_shift and best_difference <= _compute_tolerance(
                    MAX_EDGE_TOLERANCE, gate.stored_count
                ):
                    break
                mask = self._test_events(gate, rows, candidate)
                if (difference := abs(int(np.count_nonzero(mask)) - gate.stored_count)) < best_difference:
                    best_difference, convention, is_inside = difference, candidate, mask
                if best_difference <= _compute_tolerance(BASE_TOLERANCE, gate.stored_count):
                    break
        self._conventions[path] = convention
        members = np.zeros_like(parent)
        members[rows] = is_inside
        return members

    def _iterate_conventions(self, gate: Gate) -> Iterator[Convention]:
        unit_factors = list(product(*map(self._events.list_unit_factors, gate.dimensions[:2])))
        unit_factors = [(*pair, *[1.0] * (len(gate.dimensions) - 2)) for pair in unit_factors]
        yield from (Convention(factors, margin) for factors in unit_factors for margin in _AXIS_MARGINS)
        yield from (Convention(unit_factors[0], _AXIS_MARGINS[0], shift) for shift in (-1, 1))

    def _test_events(self, gate: Gate, rows: np.ndarray, convention: Convention) -> np.ndarray:
        assert gate.region is not None
        columns = []
        for dimension, factor in zip(gate.dimensions, convention.unit_factors, strict=True):
            columns.append(self._events.get_coordinates(dimension, factor)[rows])
            if convention.axis_margin is not None:
                (low, high), margin = dimension.limits, convention.axis_margin * dimension.bin_width
                np.clip(columns[-1], low + margin, high - margin, out=columns[-1])
        masks = [gate.region.contains(columns) ^ (gate.kind == "not")]
        for signs in product((-1, 1), repeat=min(2, len(columns))) if convention.edge_shift else ():
            shifted = [
                x + sign * axis.bin_width
                for x, sign, axis in zip(columns, signs, gate.dimensions, strict=False)
            ]
            masks.append(gate.region.contains([*shifted, *columns[2:]]) ^ (gate.kind == "not"))
        return (np.logical_or if convention.edge_shift > 0 else np.logical_and).reduce(masks)

    def _check_count(
        self, path: GatePath, dependencies: list[GatePath], members: dict[GatePath, np.ndarray]
    ) -> None:
        gate, count = self._gates[path], int(np.count_nonzero(members[path]))
        inherited = sum(self._differences.get(other, 0) for other in dependencies)
        self._differences[path] = inherited if gate.stored_count is None else abs(count - gate.stored_count)
        if not self._unreproduced.isdisjoint(dependencies):
            self._unreproduced.add(path)
        elif gate.stored_count is not None:
            excess = self._differences[path] - _compute_tolerance(BASE_TOLERANCE, gate.stored_count)
            allowance: float = inherited
            if excess > 0 and path in self._conventions:
                # Only events within a bin of the edge, on the side that reduces the difference, count.
                shifted = self._conventions[path]._replace(edge_shift=1 if count < gate.stored_count else -1)
                edge_count = np.count_nonzero(
                    self._test_events(gate, np.flatnonzero(members[path[:-1]]), shifted)
                )
                allowance = min(
                    inherited + abs(int(edge_count) - count),
                    _compute_tolerance(MAX_EDGE_TOLERANCE, gate.stored_count),
                )
            if excess > allowance:
                self.mismatches.append(path)
                self._unreproduced.add(path)


def _compute_tolerance(tolerance: tuple[int, float], stored_count: int) -> float:
    return max(tolerance[0], tolerance[1] * stored_count)
