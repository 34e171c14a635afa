"""A cluster's description: its own phenotype, then how it differs from the nearest population."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from dgcytof.core.model import Model
from dgcytof.stages.discovery.phenotype import PhenotypeDescriber

MIN_DEVIATION = 0.3
NOTABLE_DIFFERENCE = 0.5
"""On the arcsinh scale."""
NOTABLE_EFFECT = 1.5
"""In standard deviations."""
MAX_NAMED_MARKERS = 3


@dataclass(frozen=True)
class Description:
    """`markers` are those that set the cluster apart from `nearest`, the most distinctive first."""

    nearest: str
    markers: tuple[str, ...]
    phenotype: str
    text: str


def describe_cluster(model: Model, values: np.ndarray) -> Description:
    """Describe a cluster from a sample of its cells, on the arcsinh scale."""
    reference, median, variance = model.reference, np.median(values, axis=0), values.var(0)
    known = [index for index in range(len(model.populations)) if (reference.label == index).any()]
    members = [reference.values[reference.label == index][:2000] for index in known]
    differences = median - np.array([np.median(cells, axis=0) for cells in members])
    nearest = int(np.square(differences).sum(1).argmin())
    difference = differences[nearest]
    effect = np.abs(difference) / np.sqrt((members[nearest].var(0) + variance) / 2 + MIN_DEVIATION**2)
    order = np.argsort(-effect, kind="stable")
    notable = [m for m in order if effect[m] >= NOTABLE_EFFECT and abs(difference[m]) >= NOTABLE_DIFFERENCE]

    def describe_marker(marker: int, up: str, down: str) -> str:
        return f"{model.markers[marker].marker} {up if difference[marker] > 0 else down}"

    contrast = ", ".join(describe_marker(marker, "high", "low") for marker in notable[:MAX_NAMED_MARKERS])
    name = model.populations[known[nearest]]
    contrast = contrast or describe_marker(order[0], "slightly higher", "slightly lower")
    describer = PhenotypeDescriber(
        [item.marker for item in model.markers], reference.values, reference.weight
    )
    phenotype = describer.describe_phenotype(median)
    return Description(
        nearest=name,
        markers=tuple(
            model.markers[m].marker for m in order[: min(max(len(notable), 2), MAX_NAMED_MARKERS + 1)]
        ),
        phenotype=phenotype,
        text=f"{phenotype}; compared with {name}: {contrast}",
    )
