"""A model on disk: one safetensors file, with all that is not an array as JSON in its header."""

from __future__ import annotations

import hashlib
import json
import os
from dataclasses import asdict
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from dgcytof.core.errors import InputError, OutputError
from dgcytof.core.model import (
    Boundaries,
    Curves,
    Model,
    Network,
    Novelty,
    RankSums,
    SyntheticReference,
    Thresholds,
)
from dgcytof.core.samples import Channel
from dgcytof.io.atomic_write import atomic_path
from dgcytof.io.output_directory import check_output_file

FORMAT_VERSION = 3
_KEY = "dgcytof"
_CURVES = ("edge", "distance", "combined")
_ARRAY_FIELDS = ("network", "novelty", "ranks", "reference", "gate_bounds", "boundaries", "parent_bounds")


def compute_model_id(model: Model) -> str:
    """Return a hash of everything in the model, as it was first stored."""
    stored_id = model.summary.get("format_1_id") or model.summary.get("format_2_id")
    return stored_id or _hash_content(_serialise(model))


def is_model(source: object) -> bool:
    """Return whether `source` is a model, or the path of a file that starts like one, even a damaged one."""
    if isinstance(source, Model):
        return True
    if not isinstance(source, Path) or not os.path.isfile(source) or not os.access(source, os.R_OK):
        return False
    with source.open("rb") as file:
        return file.read(64)[8:].startswith(b'{"__metadata__":{"%s"' % _KEY.encode())


def check_model_path(path: str | os.PathLike[str], overwrite: bool) -> None:
    """Raise OutputError unless `path` is free or, with `overwrite`, holds a model with a valid checksum."""
    if os.fspath(path).endswith(os.sep) or os.path.isdir(path):
        raise OutputError(
            f"{Path(path)} is a directory, and a model is one file. Try --out {Path(path, 'model')}."
        )
    check_output_file(Path(path), overwrite, "a dgcytof model with a valid checksum", _is_valid_model)


def _is_valid_model(path: Path) -> bool:
    try:
        load_model(path)
    except InputError:
        return False
    return True


def save_model(model: Model, path: str | os.PathLike[str], overwrite: bool = False) -> None:
    path = os.path.expanduser(path)
    check_model_path(path, overwrite)
    with atomic_path(Path(path)) as partial:
        partial.write_bytes(_serialise(model))


def load_model(path: str | os.PathLike[str]) -> Model:
    header, arrays = _read_file(Path(path).expanduser())
    if header["format_version"] > FORMAT_VERSION:
        raise InputError(
            f"{path}: the model has format {header['format_version']}, and this dgcytof reads up to "
            f"{FORMAT_VERSION}. Upgrade dgcytof."
        )
    if header.pop("checksum") != _compute_checksum(header, arrays):
        raise InputError(f"{path}: the model is damaged, as its checksum does not match. Copy it again.")

    fields = header | _unflatten(arrays)
    if fields["format_version"] < FORMAT_VERSION:
        from dgcytof.io.model_migration import migrate_model

        fields = migrate_model(fields, _hash_content(Path(path).expanduser().read_bytes()))
    return _build_model(fields, Path(path))


def _build_model(fields: dict[str, Any], path: Path) -> Model:
    network, novelty = fields["network"], fields["novelty"]
    for name in ("weights", "biases"):
        network[name] = tuple(network[name][str(depth)] for depth in range(len(network[name])))
    return Model(
        markers=tuple(Channel(**marker) for marker in fields["markers"]),
        populations=tuple(fields["populations"]),
        cofactor=fields["cofactor"],
        network=Network(**network),
        novelty=Novelty(**novelty | {name: Curves(**novelty[name]) for name in _CURVES}),
        thresholds=Thresholds(**fields["thresholds"]),
        ranks=RankSums(**fields["ranks"]),
        reference=SyntheticReference(**fields["reference"]),
        gate_bounds=fields["gate_bounds"],
        boundaries=Boundaries(**fields["boundaries"]) if "boundaries" in fields else None,
        settings=fields["settings"],
        summary=fields["summary"],
        parents=fields["parents"],
        enclosing_gates=tuple(fields["enclosing_gates"]),
        parent_bounds=fields.get("parent_bounds"),
        spillover_overrides=fields["spillover_overrides"],
        path=path,
    )


def _read_file(path: Path) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    if path.is_dir():
        advice = (
            f"Did you mean {path / 'model'}?" if (path / "model").is_file() else "Give the file from train."
        )
        raise InputError(f"{path}: is a directory, and a model is one file. {advice}")
    if not path.is_file():
        raise InputError(f"{path}: there is no such model file. Make one with `dgcytof train`.")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            header = json.loads((file.metadata() or {})[_KEY])
            return header, {name: file.get_tensor(name) for name in file.offset_keys()}
    except (safetensors.SafetensorError, KeyError, ValueError):
        raise InputError(
            f"{path}: not a dgcytof model, or one that is cut off. Copy it again, or make one with "
            "`dgcytof train`."
        ) from None


def _serialise(model: Model) -> bytes:
    header = asdict(model) | {"format_version": FORMAT_VERSION}
    del header["path"]
    arrays = _flatten({name: header.pop(name) for name in _ARRAY_FIELDS})
    header["checksum"] = _compute_checksum(header, arrays)
    return safetensors.numpy.save(arrays, {_KEY: json.dumps(header, sort_keys=True)})


def _flatten(tree: Any, prefix: str = "") -> dict[str, np.ndarray]:
    if isinstance(tree, np.ndarray):
        return {prefix[:-1]: np.ascontiguousarray(tree)}
    branches = tree.items() if isinstance(tree, dict) else enumerate(tree or ())
    return {
        name: leaf for key, branch in branches for name, leaf in _flatten(branch, f"{prefix}{key}.").items()
    }


def _unflatten(arrays: dict[str, np.ndarray]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for name, array in arrays.items():
        *parents, leaf = name.split(".")
        reduce(lambda branch, key: branch.setdefault(key, {}), parents, tree)[leaf] = array
    return tree


def _hash_content(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _compute_checksum(header: dict[str, Any], arrays: dict[str, np.ndarray]) -> str:
    digest = hashlib.sha256(json.dumps(header, sort_keys=True).encode())
    for name in sorted(arrays):
        digest.update(arrays[name].tobytes())
    return digest.hexdigest()
