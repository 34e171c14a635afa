"""Inputs on another scale than the model's, channel values, and fluorescence without telling names."""

import re

import flowio
import numpy as np
import pandas as pd
import pytest

import dgcytof
from dgcytof.conf.settings import Settings
from dgcytof.core.errors import InputError
from dgcytof.io.cohort import open_samples
from dgcytof.io.gates.reference import read_reference
from dgcytof.simulate import marker_channels, shift_batch, simulate_cells, simulate_reference
from tests.io.builders import get_block_values, make_model_from_reference, take_all_events, write_fcs

COUNTS, TRUTH = simulate_cells(3000, seed=3, variation=1)
ARCSINH = np.arcsinh(COUNTS / 5)
NAMES = [channel.marker for channel in marker_channels(32)]
OTHER_SCALES = {
    "cofactor 0.5": np.arcsinh(COUNTS / 0.5),
    "cofactor 50": np.arcsinh(COUNTS / 50),
    "cofactor 150": np.arcsinh(COUNTS / 150),
    "cofactor 500": np.arcsinh(COUNTS / 500),
    "log10": np.log10(1 + COUNTS),
    "log2": np.log2(1 + COUNTS),
    "halved": ARCSINH / 2,
    "arcsinh twice": np.arcsinh(ARCSINH),
    "arcsinh x 100": ARCSINH * 100,
    "channel values": (ARCSINH + 1) * 110,
}
SOUND_INPUTS = {
    "another donor": ARCSINH,
    "batch shift": np.arcsinh(shift_batch(COUNTS, 2, seed=1) / 5),
    "batch shift in counts": shift_batch(COUNTS, 2, seed=2),
    "three times the counts": 3 * COUNTS,
    "offset": ARCSINH + 2,
    "dim": 0.7 * ARCSINH - 0.5,
    "dead marker": ARCSINH * (np.arange(32) > 0),
    **{f"sorted population {code}": ARCSINH[code == TRUTH] for code in range(4)},
}


def make_table(values):
    return pd.DataFrame(values, columns=NAMES)


MODEL = make_model_from_reference(simulate_reference(5000))


@pytest.mark.parametrize("name", OTHER_SCALES)
def test_another_scale_stops_and_names_the_cause(tmp_path, name):
    with pytest.raises(InputError, match=r"another scale than the model's|transformed and then rescaled"):
        open_samples([make_table(OTHER_SCALES[name])], MODEL, Settings(), tmp_path)


@pytest.mark.parametrize("name", SOUND_INPUTS)
def test_sound_input_is_not_stopped_or_changed(tmp_path, name):
    (sample,) = open_samples([make_table(SOUND_INPUTS[name])], MODEL, Settings(), tmp_path)
    np.testing.assert_array_equal(take_all_events(sample), SOUND_INPUTS[name].astype(np.float32))


def test_error_names_only_the_mismatched_file_and_estimates_its_cofactor(tmp_path, caplog):
    for name, values in {"raw": COUNTS, "five": ARCSINH, "other": OTHER_SCALES["cofactor 150"]}.items():
        write_fcs(tmp_path / f"{name}.fcs", values, NAMES)
    with pytest.raises(InputError, match=r"^\S*other\.fcs: is on another scale") as error:
        open_samples([tmp_path], MODEL, Settings(), tmp_path)
    assert float(re.search(r"about (\d+)", str(error.value))[1]) == pytest.approx(150, rel=0.15)
    assert (
        len(
            open_samples(
                [tmp_path],
                MODEL,
                Settings(scale="auto", cofactor=150),
                tmp_path,
                ignore=[tmp_path / "five.fcs"],
            )
        )
        == 2
    )
    open_samples([tmp_path / "other.fcs"], MODEL, Settings(scale="arcsinh", cofactor=5), tmp_path)
    assert "other.fcs: is on another scale" in caplog.text


def test_stated_cofactor_converts_intensities_only(tmp_path, backend):
    table = make_table(OTHER_SCALES["cofactor 150"]).assign(Time=2.5, DNA1=600.0, DNA2=np.arcsinh(4))
    (sample,) = open_samples([table], MODEL, Settings(cofactor=150), tmp_path)
    actual = get_block_values(sample.source.read(0, 3000, range(35), backend), backend)
    np.testing.assert_allclose(actual[:, :32], ARCSINH, atol=1e-5)
    np.testing.assert_allclose(actual[0, 32:], [2.5, 600, np.arcsinh(120)], rtol=1e-6)
    np.testing.assert_allclose(take_all_events(sample), ARCSINH, atol=1e-5)
    with pytest.raises(InputError, match="another scale"):
        open_samples([make_table(ARCSINH)], MODEL, Settings(cofactor=150), tmp_path)


def test_stated_cofactor_gives_the_labels_of_the_counts(tmp_path, model):
    raw, other = (
        write_fcs(tmp_path / "cohort" / f"{name}.fcs", values, NAMES)
        for name, values in {"raw": COUNTS, "other": OTHER_SCALES["cofactor 150"]}.items()
    )
    overrides = ["cofactor=150", "discovery.enabled=false", "report.enabled=false", "export=[fcs]"]
    results = dgcytof.annotate([raw, other], model, out=tmp_path / "out", overrides=overrides)
    expected, actual = (results.cells(name)["best_match"].tolist() for name in ("raw", "other"))
    assert actual == expected
    (exported,) = (tmp_path / "out").rglob("other.fcs")
    exported_values = flowio.FlowData(str(exported)).as_array(preprocess=False)
    np.testing.assert_array_equal(exported_values[:, :32], OTHER_SCALES["cofactor 150"])


def test_counts_against_a_reference_with_an_unstated_cofactor(tmp_path):
    table = make_table(OTHER_SCALES["cofactor 150"]).assign(label=TRUTH + 1)
    path = write_fcs(tmp_path / "raw.fcs", COUNTS, NAMES)
    with pytest.raises(InputError, match=r"train again and set cofactor= to theirs \(about 1[456]0\)"):
        open_samples(
            [path], make_model_from_reference(read_reference([table], Settings())), Settings(), tmp_path
        )
    model = make_model_from_reference(read_reference([table], Settings(cofactor=150)))
    assert (model.cofactor, open_samples([path], model, Settings(), tmp_path)[0].scale) == (150, "counts")


@pytest.mark.parametrize(
    ("path", "published_cofactor"),
    [("donors/covid", 150), ("donors/flowcyt", 500), ("donors/poised", 5), ("labelled/multicenter", 5)],
)
def test_default_cofactor_is_near_the_published_one(shared_data, path, published_cofactor):
    table = pd.read_parquet(shared_data / f"{path}.parquet").iloc[::10]
    table = table.drop(columns=table.filter(regex="^[FS]S ").columns)
    assert 0.5 < read_reference([table], Settings()).cofactor / published_cofactor < 2


def test_channel_values_are_divided_and_never_transformed(shared_data, tmp_path):
    table = pd.read_parquet(shared_data / "donors" / "hipc.parquet").iloc[::10]
    is_reference, expected = table["donor"] == "donor1", table.iloc[:, :7].clip(lower=0) / 600
    reference = read_reference([table[is_reference]], Settings())
    np.testing.assert_allclose(reference.values, expected[is_reference], rtol=1e-6)
    samples = open_samples([table[~is_reference]], make_model_from_reference(reference), Settings(), tmp_path)
    assert {sample.scale for sample in samples} == {"arcsinh"}
    np.testing.assert_allclose(
        np.concatenate(list(map(take_all_events, samples))), expected[~is_reference], rtol=1e-6
    )
