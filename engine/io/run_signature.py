"""The settings and inputs that determine a run's results, and whether one run may continue another."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from dgcytof.conf.fields import iter_leaves
from dgcytof.core.errors import InputError
from dgcytof.core.message_formatting import format_list
from dgcytof.core.version import __version__
from dgcytof.io.atomic_write import write_json
from dgcytof.io.result_files import RECIPE

if TYPE_CHECKING:
    from dgcytof.conf.settings import Settings
    from dgcytof.core.samples import Reference, Sample

_NON_RESULT_SETTINGS = ("device", "workers", "scheduler", "chunk_size", "overwrite", "report")
_DIGEST_PARAMETERS = ("model", "reference")
_IDENTITY_EVENT_COUNT = 64


@dataclass(frozen=True)
class RunSignature:
    """`parameters` is a JSON object of settings and input digests; the other fields are keyed by sample name.

    A sample's identity digests its event count, first events, scale and batch, so a copy of its file keeps
    it. Its fingerprint changes with any modification or copy of the file, and keys its checkpoints.
    """

    parameters: dict[str, Any]
    identities: dict[str, str] = field(default_factory=dict)
    fingerprints: dict[str, str] = field(default_factory=dict)

    def find_conflict(self, previous: RunSignature, *, is_committed: bool) -> str | None:
        """Describe why this run can neither resume nor extend `previous`, or return None if it can.

        If `previous` is committed, each of its samples must be present with the same identity.
        """
        stored = dict(iter_leaves(previous.parameters))
        differences = [
            f"another {name}"
            if name in _DIGEST_PARAMETERS
            else f"{name}={_format_value(stored[name])}, not {_format_value(value)}"
            for name, value in iter_leaves(self.parameters)
            if stored.get(name, value) != value
        ]
        if differences:
            return f"it used {format_list(differences, separator='; ')}"
        required = previous.identities if is_committed else {}
        if missing := [name for name in required if name not in self.identities]:
            return (
                f"it has samples that are not among these inputs ({format_list(missing)}); "
                "to add files, give all"
            )
        if changed := [name for name in required if required[name] != self.identities[name]]:
            return f"the events, channels or batch of {format_list(changed)} have changed since"
        if previous.identities and previous.identities.keys().isdisjoint(self.identities):
            return f"it was started on other samples ({format_list(previous.identities)})"
        return None


def build_run_signature(
    settings: Settings, samples: Sequence[Sample] = (), exclude: Sequence[str] = (), **parameters: Any
) -> RunSignature:
    """Combine `parameters` with each top-level setting that can change a result and is not in `exclude`."""
    ignored = {*_NON_RESULT_SETTINGS, *exclude}
    parameters |= {name: value for name, value in asdict(settings).items() if name not in ignored}
    signature = RunSignature(json.loads(json.dumps(parameters)))
    for sample in samples:
        identity = signature.identities[sample.name] = compute_sample_identity(sample)
        columns = [int(column) for column in sample.columns]
        signature.fingerprints[sample.name] = compute_digest(identity, sample.source.fingerprint(), columns)
    return signature


def write_recipe(directory: Path, signature: RunSignature) -> None:
    write_json(directory / RECIPE, signature.parameters | {"version": __version__})


def compute_digest(*values: Any) -> str:
    """Hash JSON-serializable `values` into 24 hexadecimal digits."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:24]


def compute_reference_digest(reference: Reference) -> str:
    names: list[Any] = [
        [channel.marker for channel in reference.markers],
        reference.populations,
        reference.samples,
    ]
    names += filter(None, (reference.groups, reference.batches, reference.parents))
    digest = hashlib.sha256(json.dumps(names).encode())
    for array in (reference.values, reference.label, reference.sample, reference.enclosing_gate):
        digest.update(b"" if array is None else array.tobytes())
    return digest.hexdigest()


def compute_sample_identity(sample: Sample) -> str:
    event_count, head_digest = sample.source.events, None
    with suppress(InputError, OSError):  # An unreadable sample is reported when it is labelled.
        values = sample.source.take(np.arange(min(event_count, _IDENTITY_EVENT_COUNT)), sample.columns)
        head_digest = hashlib.sha256(values.tobytes()).hexdigest()
    return compute_digest(event_count, head_digest, sample.scale, sample.batch, sample.anchor)


def _format_value(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)
