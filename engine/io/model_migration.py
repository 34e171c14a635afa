"""Migration of stored models: format 2 had no gate tree, and format 1 also held real reference cells."""

from __future__ import annotations

from typing import Any

import numpy as np

from dgcytof.conf.compose import REMOVED_NETWORK_SETTINGS
from dgcytof.core.samples import Reference
from dgcytof.stages.classification.reference_summary import summarise_reference


def migrate_model(fields: dict[str, Any], model_id: str) -> dict[str, Any]:
    """Return a model's current fields. `model_id` is kept, so that a run that used it can be extended."""
    version = fields["format_version"]
    if version == 1:
        fields = _migrate_format_1(fields)
    summary = fields["summary"] | {f"format_{version}_id": model_id}
    return fields | {"parents": {}, "enclosing_gates": [], "spillover_overrides": {}, "summary": summary}


def _migrate_format_1(fields: dict[str, Any]) -> dict[str, Any]:
    """Return the format 2 fields of a model. `best_match` and `confidence` do not change.

    The novelty tables, the gate bounds and the synthetic cells are fitted to the stored real cells.
    """
    network, cells, settings = fields["network"], fields["reference"], fields["settings"]
    output_layer = str(len(network["weights"]) - 1)
    for name in ("weights", "biases"):  # The last output fed a third novelty score.
        network[name][output_layer] = np.ascontiguousarray(network[name][output_layer][..., :-1])
    options = settings["method"]["network"]
    for name in REMOVED_NETWORK_SETTINGS:
        del options[name]
    if settings["method"]["name"] == "paper":  # `promote` must still train the paper's network.
        options |= {"jitter": 0.0, "synthetic": 0.0}
        settings["method"]["adapt_gates"] = False
    samples, populations = np.zeros(len(cells["label"]), np.int32), tuple(fields["populations"])
    reference = Reference(
        cells["values"], cells["label"], samples, (), populations, ("",), fields["cofactor"]
    )
    summary = summarise_reference(
        reference, cells["weight"], settings["method"]["learn_ungated"], settings["seed"]
    )
    novelty = {
        name: value if isinstance(value, np.ndarray) else vars(value)
        for name, value in vars(summary.novelty).items()
    }
    return fields | {
        "novelty": novelty,
        "gate_bounds": summary.gate_bounds,
        "reference": vars(summary.reference),
    }
