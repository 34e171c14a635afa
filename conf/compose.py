"""Builds validated settings from the defaults, a YAML file, keywords and Hydra overrides, in that order."""

from __future__ import annotations

import difflib
import itertools
import json
import logging
import math
import os
import re
from collections.abc import Mapping, Sequence
from functools import reduce
from pathlib import Path
from typing import Any, get_args

from dgcytof.conf.fields import iter_leaves, iter_settings
from dgcytof.conf.settings import Settings
from dgcytof.core.errors import SettingsError

logger = logging.getLogger(__name__)

DEFAULTS = {key: value for key, value, _ in iter_settings(Settings())}
MAX_SWEEP_JOBS = 1000
REMOVED_NETWORK_SETTINGS = ("made_up", "made_up_units", "blur")
"""Stored searches and format 1 models still list these."""
# Importing Hydra and composing take 0.2 s, which users would feel in a small run of 0.7 s. So Hydra is
# bypassed for booleans, integers and bare words that already have their setting's type.
_SIMPLE_OVERRIDE = re.compile(
    r"(?P<key>[a-z][a-z0-9_.]*)=(?:(?P<literal>true|false|null|0|[1-9][0-9]{0,17})|(?!inf|nan)(?P<word>[a-z]+))"
)


def compose(
    overrides: Sequence[str] = (),
    *,
    config: str | os.PathLike[str] | None = None,
    keywords: Mapping[str, Any] | None = None,
) -> Settings:
    """Return validated settings. `overrides` take precedence over nested `keywords`, then `config`."""
    return build_settings(collect_values(overrides, config, keywords or {}))


def collect_values(
    overrides: Sequence[str], config: str | os.PathLike[str] | None, keywords: Mapping[str, Any]
) -> dict[str, Any]:
    """Return only the values that the user set, by dotted key."""
    values = _read_config_file(Path(config).expanduser()) if config is not None else {}
    values |= _flatten_and_validate(keywords)
    for text in _as_sequence(overrides):
        values |= _flatten_and_validate(_parse_value(text))
    return values


def _parse_value(text: str) -> dict[str, Any]:
    if match := _SIMPLE_OVERRIDE.fullmatch(text):
        return {match["key"]: match["word"] or json.loads(match["literal"])}
    from dgcytof.conf.hydra_adapter import parse_override

    key, value, choices = parse_override(text, max_choices=0)
    if choices is not None:
        raise SettingsError(
            f"{text} gives several values. Add --multirun to run each, or write a list as {key}=[a,b]."
        )
    return {key: value}


def expand_sweep(overrides: Sequence[str]) -> tuple[list[str], list[dict[str, Any]]]:
    """Return the overrides that have one value, and the Cartesian product of the others' values."""
    from dgcytof.conf.hydra_adapter import parse_override

    fixed_overrides, axes = [], []
    for text in _as_sequence(overrides):
        key, _, choices = parse_override(text, MAX_SWEEP_JOBS + 1)
        if choices is None:
            fixed_overrides.append(text)
        else:
            axes.append([f"{key}={choice}" for choice in choices])
    if not 0 < math.prod(map(len, axes)) <= MAX_SWEEP_JOBS:
        raise SettingsError(f"A sweep must have from 1 to {MAX_SWEEP_JOBS:,} jobs. Change the swept values.")
    values = [[collect_values([choice], None, {}) for choice in axis] for axis in axes]
    jobs = [dict(item for part in job for item in part.items()) for job in itertools.product(*values)]
    return fixed_overrides, jobs


def build_settings(values: Mapping[str, Any]) -> Settings:
    """Return the selected method's settings with `values` applied, after checking every constraint."""
    settings = _build_without_hydra(values)
    if settings is None:
        from dgcytof.conf.hydra_adapter import compose_with_hydra

        settings = compose_with_hydra(values)
    for key, value, constraint in iter_settings(settings):
        if not constraint.allows(value):
            subject = "each item" if isinstance(value, list) else "it"
            raise SettingsError(
                f"{key}={value} is not allowed: {subject} must be {str(constraint) or 'a finite number'}."
            )
    return settings


def check_method(values: Mapping[str, Any], model_settings: Mapping[str, Any]) -> None:
    """Raise if a `method` setting in `values` contradicts `model_settings`."""
    method_values = {key: value for key, value in values.items() if key.startswith("method.")}
    model_values = dict(iter_leaves(model_settings))
    for key, value, _ in iter_settings(build_settings(method_values)):
        if key in method_values and model_values.get(key, value) != value:
            raise SettingsError(
                f"{format_override(key, value)} contradicts the model, which has "
                f"{format_override(key, model_values[key])}. "
                "The method is fixed in training: give this setting to train."
            )


def _as_sequence(overrides: Sequence[str]) -> Sequence[str]:
    return [overrides] if isinstance(overrides, str) else overrides


def format_override(key: str, value: Any) -> str:
    """Format a setting as a command-line override."""
    text = json.dumps(value, separators=(",", ":")).replace('"', "")
    return f"{'method' if key == 'method.name' else key}={text}"


def list_methods() -> list[str]:
    return sorted(path.stem for path in (Path(__file__).parent / "method").glob("*.yaml"))


def _read_config_file(path: Path) -> dict[str, Any]:
    import yaml

    try:
        tree = yaml.safe_load(path.read_bytes()) or {}
    except OSError as error:
        raise SettingsError(f"{path}: cannot read this settings file ({error.strerror}).") from error
    except yaml.YAMLError as error:
        raise SettingsError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
    if not isinstance(tree, dict):
        raise SettingsError(f"{path} holds no settings. Write one `key: value` on each line.")
    group_choices = {}
    match tree.pop("defaults", []):  # The syntax of Hydra's experiment files.
        case [{"override /method": name}] | [{"override /method": name}, "_self_"]:
            group_choices["method"] = name
        case [] | ["_self_"]:
            pass
        case _:
            raise SettingsError(f"{path}: `defaults` can only hold `- override /method: NAME`.")
    values = dict(iter_leaves(tree))
    for key in (f"method.network.{name}" for name in REMOVED_NETWORK_SETTINGS):
        if values.pop(key, None) is not None:
            logger.warning("%s: %s no longer exists, and is ignored.", path, key)
    try:
        return _flatten_and_validate(group_choices) | _flatten_and_validate(values)
    except SettingsError as error:
        raise SettingsError(f"{path}: {error}") from None


def _flatten_and_validate(tree: Mapping[Any, Any]) -> dict[str, Any]:
    """Return built-in values by dotted key, and raise for an unknown key."""
    flat = {}
    for key, value in iter_leaves(tree):
        key = "method.name" if key == "method" else key
        if key not in DEFAULTS:
            raise SettingsError(_describe_unknown_key(key))
        if hasattr(value, "tolist"):  # NumPy's numbers and arrays
            value = value.tolist()
        if isinstance(DEFAULTS[key], list):
            value = list(value) if isinstance(value, list | tuple) else [] if value is None else [value]
        if key == "method.name" and value not in list_methods():
            raise SettingsError(
                f"method={value} is not allowed: it must be one of {', '.join(list_methods())}."
            )
        flat[key] = value
    return flat


def _describe_unknown_key(key: str) -> str:
    if members := [known_key for known_key in DEFAULTS if known_key.startswith(f"{key}.")]:
        return f"{key} is a group of settings. Set one of {', '.join(members)}."

    def compute_similarity(known_key: str) -> float:
        parts = known_key.split(".")
        suffixes = (".".join(parts[start:]) for start in range(len(parts)))
        return max(difflib.SequenceMatcher(None, key.lower(), suffix).ratio() for suffix in suffixes)

    nearest = max(["method", *DEFAULTS], key=compute_similarity)
    hint = (
        f"The nearest is {nearest}"
        if compute_similarity(nearest) > 0.6
        else "Paths are arguments, not settings"
    )
    return f"Unknown setting {key}. {hint}; `dgcytof settings` lists them all."


def _build_without_hydra(values: Mapping[str, Any]) -> Settings | None:
    """Return the defaults with `values` assigned, or None if a value or the method needs Hydra."""
    settings = Settings()
    for key, value in values.items():
        *sections, name = key.split(".")
        section = reduce(getattr, sections, settings)
        declared_type = section.__annotations__[name]
        has_declared_type = type(value) in (get_args(declared_type) or [declared_type])
        if not has_declared_type or (isinstance(value, str) and not value.isalpha()):
            return None
        setattr(section, name, value)
    return settings if settings.method.name == "default" else None
