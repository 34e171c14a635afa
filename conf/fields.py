"""Dataclass fields that carry a setting's description and constraints."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Constraint:
    """A setting's description and allowed values. For a list, the limits apply to each item."""

    description: str = ""
    choices: tuple[str, ...] = ()
    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None
    below: float | None = None

    def allows(self, value: Any) -> bool:
        if isinstance(value, list):
            return not any(isinstance(item, list | dict) or not self.allows(item) for item in value)
        if isinstance(value, str):
            return not self.choices or value in self.choices
        if value is None or isinstance(value, bool):
            return True
        return (
            abs(value) < math.inf
            and (self.at_least is None or value >= self.at_least)
            and (self.above is None or value > self.above)
            and (self.at_most is None or value <= self.at_most)
            and (self.below is None or value < self.below)
        )

    def __str__(self) -> str:
        if self.choices:
            return "one of " + ", ".join(self.choices)
        limits = {
            "at least": self.at_least,
            "above": self.above,
            "at most": self.at_most,
            "below": self.below,
        }
        return " and ".join(f"{word} {limit:,}" for word, limit in limits.items() if limit is not None)


def setting(default: T, description: str, **limits: Any) -> T:
    """Return a dataclass field with a `Constraint`, whose other fields are `limits`."""
    return field(
        default_factory=lambda: copy.copy(default), metadata={"constraint": Constraint(description, **limits)}
    )


def iter_settings(section: Any, prefix: str = "") -> Iterator[tuple[str, Any, Constraint]]:
    """Yield the dotted key, value and constraint of each setting in a tree of dataclasses."""
    for member in fields(section):
        value = getattr(section, member.name)
        if is_dataclass(value):
            yield from iter_settings(value, f"{prefix}{member.name}.")
        else:
            yield prefix + member.name, value, member.metadata.get("constraint", Constraint())


def iter_leaves(tree: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted key and value of each setting in nested mappings."""
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from iter_leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
