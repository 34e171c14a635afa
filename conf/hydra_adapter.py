"""The only module that uses Hydra's global state or its override parser, which is not a public API."""

import itertools
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, cast

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import OverrideType, Transformer
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from dgcytof.conf.fields import iter_settings
from dgcytof.conf.settings import Settings
from dgcytof.core.errors import SettingsError

_global_state_lock = threading.Lock()


class Override(NamedTuple):
    """`key=value` or, for a sweep, the text of each of its `choices`."""

    key: str
    value: Any = None
    choices: list[str] | None = None


def parse_override(text: str, max_choices: int) -> Override:
    """Parse `text` with Hydra's grammar. A sweep's choices are truncated to `max_choices`."""
    try:
        [override] = OverridesParser.create().parse_overrides([text])
    except HydraException as error:
        raise SettingsError(
            f"Cannot read the setting {text!r}. Write key=value, a list as key=[a,b], "
            "and special characters inside quotes, as key=\"'a b'\"."
        ) from error
    if override.type != OverrideType.CHANGE or override.package is not None:
        raise SettingsError(f"{text}: settings cannot be added or removed. Write plain key=value.")
    if not override.is_sweep_override():
        return Override(override.key_or_group, override.value())
    if not override.is_discrete_sweep():
        raise SettingsError(f"{text} cannot be swept. Write key=a,b or key=range(0,3).")
    choices = itertools.islice(override.sweep_iterator(Transformer.encode), max_choices)
    return Override(override.key_or_group, choices=list(map(str, choices)))


def compose_with_hydra(values: Mapping[str, Any]) -> Settings:
    """Load the method's YAML file, then set `values` (by dotted key), converted to their declared types."""
    with _global_state_lock:
        # The caller may itself be a Hydra application, and Hydra allows one instance at a time.
        previous_instance, GlobalHydra.instance().hydra = GlobalHydra.instance().hydra, None
        try:
            ConfigStore.instance().store("dgcytof_settings", Settings)
            with hydra.initialize_config_dir(str(Path(__file__).parent), version_base="1.3"):
                config = hydra.compose("config", [f"method={values.get('method.name', 'default')}"])
        finally:
            GlobalHydra.instance().hydra = previous_instance
    try:
        for key, value in values.items():
            OmegaConf.update(config, key, value, merge=False)
        return cast(Settings, OmegaConf.to_object(config))
    except OmegaConfBaseException as error:
        key = str(error.full_key).partition("[")[0]
        defaults = {name: default for name, default, _ in iter_settings(Settings())}
        raise SettingsError(
            f"{key}={values.get(key)} is not allowed: {str(error).splitlines()[0]}. "
            f"The default is {defaults.get(key)}."
        ) from error
