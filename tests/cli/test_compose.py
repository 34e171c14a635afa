"""Settings from overrides, keywords and files."""

from dataclasses import asdict

import hydra
import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

from dgcytof.conf.compose import DEFAULTS, check_method, compose, expand_sweep, format_override
from dgcytof.conf.fields import iter_settings
from dgcytof.conf.settings import Settings
from dgcytof.core.errors import SettingsError


def test_the_default_method_is_the_dataclass_defaults():
    assert compose(["method=default", "export=[]"]) == compose([]) == Settings()


@pytest.mark.parametrize(
    ("key", "text"),
    [
        *(("seed", text) for text in ("7", "007", "true", "null")),
        *(("cofactor", text) for text in ("7", "inf", "null")),
        *(("scheduler", text) for text in ("local", "false", "nan")),
        ("clean", "false"),
        ("clean", "0"),
        ("batch", "none"),
        ("method", "paper"),
    ],
)
def test_hydra_bypass_matches_hydra(key, text):
    def get_outcome(*overrides):
        try:
            return repr(compose(overrides))
        except SettingsError as error:
            return str(error)

    # The space and the list force the path through Hydra.
    assert get_outcome(f"{key}={text}") == get_outcome("export=[]", f"{key}= {text}")


def test_overrides_apply_on_top_of_the_method_in_any_order():
    paper = compose(["method=paper"])
    assert (paper.method.name, paper.method.calibration.against) == ("paper", "cohort")
    changed = compose(["method.calibration.rounds=3", "method=paper"])
    assert (changed.method.calibration.rounds, changed.method.network) == (3, paper.method.network)


def test_precedence_is_overrides_then_keywords_then_file(tmp_path):
    file = tmp_path / "a, é=b.yaml"
    file.write_text("method: paper\nseed: 1\ncofactor: 2\nbatch: none\nmethod.network.l2: 1e-4\n")
    keywords = {"seed": 2, "cofactor": np.float32(3), "discovery": {"enabled": False}, "export": "fcs"}
    actual = compose(["seed=3"], config=file, keywords=keywords)
    assert (actual.seed, actual.cofactor, actual.batch, actual.export) == (3, 3.0, "none", ["fcs"])
    assert (actual.method.name, actual.method.network.l2, actual.discovery.enabled) == ("paper", 1e-4, False)


def test_a_hydra_experiment_file_chooses_its_method(tmp_path):
    file = tmp_path / "experiment.yaml"
    file.write_text("# @package _global_\ndefaults:\n  - override /method: paper\nseed: 4\n")
    assert compose(config=file) == compose(["method=paper", "seed=4"])


def test_settings_round_trip_through_yaml_and_overrides(tmp_path):
    settings = compose(["method=paper", "export=[fcs,csv]", "scheduler=tcp://127.0.0.1:8786"])
    (tmp_path / "all.yaml").write_text(yaml.safe_dump(asdict(settings)))
    assert compose(config=tmp_path / "all.yaml") == settings
    assert compose([format_override(key, value) for key, value, _ in iter_settings(settings)]) == settings


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("sede=1", "nearest is seed"),
        ("dropout=0.1", "nearest is method.network.dropout"),
        ("discovery=false", "discovery.enabled"),
        ("+typo=1", "cannot be added"),
        ("~seed", "cannot be added or removed"),
        ("method=papr", "one of default, paper"),
        ("device=gpu", "one of auto, cpu, cuda"),
        ("seed=1.5", "seed=1.5 is not allowed"),
        ("seed=null", "seed=None is not allowed"),
        ("cofactor=0", "above 0"),
        ("cofactor=inf", "cofactor=inf is not allowed"),
        ("workers=0", "at least 1"),
        ("method.network.dropout=1", "below 1"),
        ("method.network.hidden=[64,0]", "each item must be at least 1"),
        ("export=[fcs,xlsx]", "each item must be one of fcs"),
        ("seed=0,1", "--multirun"),
        ("seed=é", "Cannot read"),
    ],
)
def test_invalid_override_error_names_the_fix(override, message):
    with pytest.raises(SettingsError, match=message):
        compose([override])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: [", "not valid YAML"),
        ("- 1", "holds no settings"),
        ("sead: 1", "nearest is seed"),
        (None, "cannot read"),
    ],
)
def test_invalid_config_error_names_the_file(tmp_path, text, message):
    if text is not None:
        (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(SettingsError, match=rf"mine\.yaml.*{message}"):
        compose(config=tmp_path / "mine.yaml")


@hypothesis_settings(max_examples=20)
@given(st.sampled_from(sorted(DEFAULTS)), st.text("0123456789.-e[]{},:$' aé?", max_size=5))
def test_any_value_satisfies_its_constraint_or_raises_settings_error(key, value):
    try:
        settings = compose([f"{key}={value}"])
    except SettingsError as error:
        assert key.removesuffix(".name") in str(error)
    else:
        assert all(constraint.allows(value) for _, value, constraint in iter_settings(settings))


def test_every_setting_has_a_description_and_every_number_a_lower_bound():
    for key, value, constraint in iter_settings(Settings()):
        assert constraint.description, key
        if isinstance(value, int | float) and not isinstance(value, bool):
            assert constraint.at_least is not None or constraint.above is not None, key


def test_callers_hydra_instance_is_restored(tmp_path):
    (tmp_path / "theirs.yaml").write_text("answer: 42\n")
    with hydra.initialize_config_dir(str(tmp_path), version_base="1.3"):
        assert compose(["seed=1"]).seed == 1
        assert hydra.compose("theirs").answer == 42


def test_sweep_is_the_cartesian_product():
    fixed, jobs = expand_sweep(["seed=range(1,3)", "batch=none", "method.network.hidden=[8],[8,4]"])
    assert fixed == ["batch=none"]
    assert [tuple(job.values()) for job in jobs] == [(1, [8]), (1, [8, 4]), (2, [8]), (2, [8, 4])]


@pytest.mark.parametrize(
    "override", ["seed=range(0,1000000000)", "seed=range(0,0)", "cofactor=interval(1,2)"]
)
def test_oversized_or_empty_sweep_is_rejected(override):
    with pytest.raises(SettingsError, match="swe"):
        expand_sweep([override])


def test_only_a_method_setting_that_contradicts_the_model_is_rejected():
    trained = asdict(compose(["method=paper", "method.network.batches=7"]))
    check_method({"method.name": "paper", "seed": 5}, trained)
    with pytest.raises(SettingsError, match="method=default contradicts the model, which has method=paper"):
        check_method({"method.name": "default"}, trained)
