"""From a discovered cluster to a model that knows it."""

import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import f1_score, pairwise_distances_argmin_min
from synthetic_run import build_synthetic_run

import dgcytof
from dgcytof.backends import select_backend
from dgcytof.conf.settings import Settings
from dgcytof.core.cells import NONE
from dgcytof.core.errors import InputError, OutputError
from dgcytof.core.model import SyntheticReference
from dgcytof.io.model_file import load_model
from dgcytof.report.naming import get_run_tag
from dgcytof.simulate import POPULATIONS, marker_channels, shift_batch, simulate_cells
from dgcytof.stages.classification.classifier import Classifier
from dgcytof.workflows.promote import assign_populations, extend_reference, promote, read_names

CPU = select_backend("cpu")
MARKERS = [channel.marker for channel in marker_channels(32)]


def compute_f1_by_population(model, counts, truth):
    found = Classifier(CPU, model).label_values(np.arcsinh(counts / 5).astype(np.float32)).population
    labels = np.array([*model.populations, "none"])[found]
    return dict(
        zip(
            POPULATIONS,
            f1_score(truth, labels, labels=POPULATIONS, average=None, zero_division=0),
            strict=True,
        )
    )


def test_a_promoted_cluster_is_known_in_fresh_cells(study, results, model, tmp_path):
    sheet = tmp_path / "names.csv"
    sheet.write_text(f"cluster,name\nnovel_1,{study.planted}\n")
    stored = (results.directory / "model").read_bytes()
    dgcytof.promote(results.directory, names=sheet, out=tmp_path / "new", device="cpu")
    new = load_model(tmp_path / "new")
    assert new.populations == (*model.populations, study.planted)
    assert new.settings == model.settings
    assert (results.directory / "model").read_bytes() == stored

    counts, codes = simulate_cells(30_000, seed=99, planted=0.02)
    truth = np.array(POPULATIONS)[codes]
    assert compute_f1_by_population(new, counts, truth)[study.planted] >= 0.9
    others = truth != study.planted
    before, after = (compute_f1_by_population(one, counts[others], truth[others]) for one in (model, new))
    assert np.mean([before[name] - after[name] for name in truth[others]]) <= 0.005


def test_the_old_model_is_never_replaced(results, model_path, tmp_path):
    copy = shutil.copy(model_path, tmp_path / "model")
    with pytest.raises(OutputError, match="never replaces"):
        promote(results.directory, {"novel_1": "NKT"}, copy, Settings(overwrite=True))
    assert copy.read_bytes() == model_path.read_bytes()


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return build_synthetic_run(tmp_path_factory.mktemp("run"), cells=20_000, kept=1000)


@pytest.mark.parametrize(
    "text",
    [
        "cluster,name\nnovel_1,NK T\nungated_1,007\n",
        "cluster, name\nungated_1, 007\nnovel_2,\nnovel_1, NK  T \n",
        "\ufeffMy names;;\r\nName;Cluster;Run\r\nNK T;Novel_1;{run}\r\n007;ungated_1;\r\n;;\r\n",
    ],
)
def test_sheets_as_people_save_them(run, tmp_path, text):
    (tmp_path / "names.csv").write_bytes(text.format(run=get_run_tag(run)).encode())
    assert read_names(tmp_path / "names.csv", run) == {"novel_1": "NK T", "ungated_1": "007"}


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("novel_1,NKT,run-0123456789ab", "different run"),
        ("novel_9,NKT,", "line 2: .* no cluster 'novel_9'. Its clusters are: novel_1, novel_2, ungated_1"),
        ("novel_1,NKT,\nnovel_1,MAIT,", "line 3: novel_1 is both"),
        ("novel_1,,", "no cluster has a name"),
        ("novel_1,Novel_2,", "uses the name 'Novel_2' itself"),
    ],
)
def test_bad_sheets_are_refused(run, tmp_path, rows, message):
    (tmp_path / "names.csv").write_text(f"cluster,name,run\n{rows}\n")
    with pytest.raises(InputError, match=f"names.csv.*{message}"):
        read_names(tmp_path / "names.csv", run)


def test_names_merge_and_add():
    names = {"novel_1": "MAIT", "novel_2": "b cells", "novel_3": "mait", "novel_4": "nk"}
    populations, targets = assign_populations(names, ("B  cells", "NK", "nk"))
    assert populations == ("B  cells", "NK", "nk", "MAIT")
    assert list(targets.values()) == [3, 0, 3, 2]


def test_ungated_reference_cells_do_not_contradict_a_promoted_cluster(run):
    markers, truth = list(run.marker_columns), run.truth
    random = np.random.default_rng(1)
    centre = truth[truth["group"] == "ungated_1"][markers].mean().to_numpy()
    parts = {
        "gated": run.model.reference.values[:1000],
        "in the cluster": centre + random.normal(0, 0.4, (300, len(markers))),
        "other ungated": truth[truth["group"] == "ungated"][markers].to_numpy()[:200],
        "unlike any cell of the cohort": centre + 30 + random.normal(0, 0.4, (100, len(markers))),
    }
    values = np.concatenate(list(parts.values())).astype(np.float32)
    label = np.r_[run.model.reference.label[:1000], np.full(600, NONE)].astype(np.int16)
    sample = SyntheticReference(values, label, weight=np.full(1600, 2.0), novelty=np.zeros(1600))
    model = vars(run.model) | {"reference": sample, "cofactor": 5}
    results = SimpleNamespace(**vars(run) | {"model": SimpleNamespace(**model)})

    reference, weight = extend_reference(results, (*run.model.populations, "new"), {"ungated_1": 4}, CPU)
    left = {row.tobytes() for row in reference.values[reference.label == NONE]}
    kept = {
        name: sum(row.tobytes() in left for row in part.astype(np.float32)) for name, part in parts.items()
    }
    assert kept["in the cluster"] < 10
    assert (kept["other ungated"], kept["unlike any cell of the cohort"]) == (200, 100)
    assert weight[reference.label == 4].sum() / 3200 == pytest.approx(np.mean(truth["group"] == "ungated_1"))


def test_a_seed_that_is_given_is_used(results, model):
    new = dgcytof.promote(results, {"novel_1": "NKT"}, seed=5, device="cpu")
    assert new.settings == model.settings | {"seed": 5}


def with_short_training(model):
    method = model.settings["method"]
    method = method | {"network": method["network"] | {"batches": 500}}
    return replace(model, settings=model.settings | {"method": method})


def test_promoted_cells_are_corrected_and_synthetic_and_come_from_sound_samples(model):
    counts, _ = simulate_cells(12_000, seed=1, planted=0.04)
    shifted = pd.DataFrame(shift_batch(counts), columns=MARKERS).assign(sample="shifted")
    cohort = pd.concat([shifted, shifted.assign(sample="broken", CD161=np.float32(0))])
    results = dgcytof.annotate(cohort, with_short_training(model), device="cpu", report={"enabled": False})
    assert results.samples["corrected"].all() and results.samples["suspect_markers"][1] == "CD161"
    promoted = dgcytof.promote(results, {"novel_1": "NKT"}, device="cpu")

    stored = promoted.reference.values[promoted.reference.label == promoted.populations.index("NKT")]
    measured = results.sampled_cells.query("cluster == 'novel_1' and sample == 'shifted'")[MARKERS]
    assert len(stored) == len(measured)
    real_cells = results.correction("shifted").apply(CPU, measured.to_numpy())
    gaps = [abs(np.median(values, 0) - np.median(stored, 0)).max() for values in (real_cells, measured)]
    assert gaps[0] < 0.1 and gaps[1] > 0.7
    assert pairwise_distances_argmin_min(real_cells, stored)[1].min() > 0.3


def simulate_activated_monocytes(seed):
    counts, codes = simulate_cells(12_000, seed=seed)
    truth = np.array(POPULATIONS, object)[codes]
    rows = np.flatnonzero(truth == "Classical monocytes")[::5]
    counts[rows, MARKERS.index("CD25")] = np.random.default_rng(seed).lognormal(5.5, 0.3, len(rows))
    truth[rows] = "Activated"
    return counts, truth


def test_a_subset_becomes_a_population(model):
    table = pd.DataFrame(simulate_activated_monocytes(1)[0], columns=MARKERS)
    results = dgcytof.annotate(table, with_short_training(model), device="cpu", report={"enabled": False})
    cells = results.cells(results.samples["sample"][0])
    assert set(cells["population"][cells["cluster"] == "subset_1"]) == {"Classical monocytes"}
    promoted = dgcytof.promote(results, {"subset_1": "Activated"}, device="cpu")
    counts, truth = simulate_activated_monocytes(2)
    codes = Classifier(CPU, promoted).label_values(np.arcsinh(counts / 5)).population
    actual = np.array([*promoted.populations, "none"])[codes]
    assert f1_score(truth, actual, labels=["Activated", "Classical monocytes"], average=None).min() > 0.98


def test_a_promoted_model_still_moves_its_gates():
    rng = np.random.default_rng(0)

    def simulate_sample(name, offset, planted_count=0):
        """The lab's gate on CD3 lies in the valley between two modes, wherever `offset` puts that."""
        values = rng.normal([2, 0.5, 3], [0.55, 0.2, 0.2], (6000, 3)) + rng.integers(0, 2, (6000, 1)) * [
            2,
            0,
            0,
        ]
        values[:planted_count] = rng.normal([0.3, 5, 0.3], 0.15, (planted_count, 3))
        table = pd.DataFrame(abs(values + np.array([offset, 0, 0])), columns=["CD3", "CD19", "CD45"])
        return table.assign(sample=name, label=np.where(values[:, 0] > 3, "high", "low"))

    options = {"device": "cpu", "scale": "arcsinh"}
    reference = pd.concat(simulate_sample(str(offset), offset) for offset in (-0.3, -0.1, 0.1, 0.3))
    model = dgcytof.train(reference, method={"network": {"batches": 500}}, **options)
    cohort, options = simulate_sample("new", 0.4, 400), options | {"report": {"enabled": False}}
    results = dgcytof.annotate(cohort.drop(columns="label"), model, **options)
    promoted = dgcytof.promote(results, {results.clusters["cluster"][0]: "B"}, device="cpu")
    assert promoted.boundaries.uncertainty.shape[0] == 4 and 0 in promoted.boundaries.markers
    after = dgcytof.annotate(cohort.drop(columns="label"), promoted, **options)
    assert after.run["samples"]["new"]["gate_offsets"][0] == pytest.approx(-0.4, abs=0.15)
