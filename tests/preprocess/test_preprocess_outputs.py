import json
import re

import flowio
import numpy as np
import pandas as pd
import pytest
from preprocess_runs import read_events, read_output_bytes, read_with_flowio, run_preprocess

from benchmarks.preprocess import speed
from benchmarks.preprocess.acquisitions import LABELS, NAMES, write_acquisition
from dgcytof.cli import main
from dgcytof.conf.settings import Settings
from dgcytof.core.errors import InputError, OutputError
from dgcytof.execution import partitions
from dgcytof.export.fcs import write_fcs
from dgcytof.io.cohort import open_samples
from dgcytof.stages.preprocess.event_rate import find_rate_anomalies


def test_every_event_is_in_one_sample_or_has_a_reason(pool, tmp_path):
    events = pool.events.copy()
    events[[3, 4], [5, 30]] = np.nan, np.inf
    path = write_acquisition(tmp_path / "pool.fcs", events, cyt="Helios")
    original = path.read_bytes()
    result = run_preprocess(path, key=pool.key)

    table = read_events(result, "pool")
    assert list(table) == ["sample", "reason", "factor", "separation"] and len(table) == len(events)
    assert (table["sample"].isna() == table["reason"].notna()).all() and path.read_bytes() == original
    assert table["reason"][3:5].tolist() == ["not finite"] * 2
    assert table["reason"].value_counts().to_dict() == {
        name: count for name, count in result.removed.items() if count
    }
    assert pd.read_csv(result.directory / "files.csv").iloc[0, 2:9].sum() == len(events)
    assert result.sample_count == 20
    for row in result.samples.itertuples():
        is_sample = (table["sample"] == row.sample_id).to_numpy(bool)
        expected = events[is_sample]
        expected[:, 2:] *= table["factor"].to_numpy()[is_sample, None]
        np.testing.assert_array_equal(read_with_flowio(result.fcs / row.file_name), expected)
        assert row.events == len(expected)
    written = flowio.FlowData(str(result.fcs / "S0.fcs"))
    assert (written.pnn_labels, written.pns_labels, written.text["cyt"]) == (NAMES, LABELS, "Helios")


def test_workers_chunks_and_partitions_change_no_byte(pool, tmp_path, monkeypatch):
    options = {"key": pool.key, "spillover": pool.matrix}
    run_preprocess(pool.path, tmp_path / "a", workers=1, **options)
    monkeypatch.setattr(partitions, "PARTITION_EVENTS", 2500)
    monkeypatch.setattr(partitions, "_MIN_TASK_EVENTS", 1)
    run_preprocess(pool.path, tmp_path / "b", workers=3, chunk_size=777, **options)
    first, second = (read_output_bytes(tmp_path / name) for name in "ab")
    # A partition is a row group, so only the tables' values are equal.
    assert [path.suffix for path in first if first[path] != second[path]] == [".parquet"]
    pd.testing.assert_frame_equal(
        *(pd.read_parquet(tmp_path / name / "events") for name in "ab"), check_exact=True
    )


def test_annotate_opens_the_output_with_its_sheet_and_names_stay_text(pool, tmp_path):
    key = pd.read_csv(pool.key).assign(condition=["ill", "well"] * 10)
    key.loc[:3, "sample"] = ["../up", "=1+1", "<script>alert(1)</script>", "s4"]
    result = run_preprocess(pool.path, tmp_path / "out", key=key, report={"enabled": True})
    samples = open_samples([result.fcs], None, Settings(), tmp_path, sheet=result.sheet)
    assert {sample.name: sample.details["condition"] for sample in samples} == dict(
        key[["sample", "condition"]].values
    )
    assert {sample.batch for sample in samples} == {"pool"}
    assert "'=1+1" in result.sheet.read_text()
    assert "<script>alert" not in (result.directory / "report.html").read_text()


def test_the_command_prints_the_counts_and_draws_every_step(pool, tmp_path, capsys):
    events = pool.events.copy()
    events[6000:, 0] += 3000
    path = write_acquisition(tmp_path / "clogged.fcs", events)
    arguments = path, "--key", pool.key, "--spillover", pool.matrix, "--out", tmp_path / "out"
    assert main(["preprocess", *map(str, arguments), "device=cpu"]) == 0
    assert "12,000 events gave 20 samples" in capsys.readouterr().out
    page = (tmp_path / "out/report.html").read_text()
    figures = json.loads(re.search(r'<script id="data"[^>]*>(.*?)</script>', page)[1])["figures"]
    assert set(figures) == {"beads_before", "beads_after", "event_rate", "separation", "yields", "spillover"}
    before, after = (np.array(figures[name]["data"][0]["y"][:-1]) for name in ("beads_before", "beads_after"))
    assert before.max() / before.min() > 1.25 and after.max() / after.min() < 1.06
    assert "<td>clog</td>" in page and str(tmp_path) not in page


def test_clogs_and_jumps_are_found_and_poisson_noise_is_not():
    counts = np.random.default_rng(0).poisson(np.linspace(60, 40, 200))
    assert not find_rate_anomalies(counts)
    counts[20:25], counts[100] = 3, 200
    assert [anomaly[:3] for anomaly in find_rate_anomalies(counts)] == [("clog", 20, 25), ("jump", 100, 101)]


def test_another_runs_output_and_the_inputs_are_never_replaced(pool, tmp_path):
    out = tmp_path / "out"
    run_preprocess(pool.path, out, key=pool.key)
    written = read_output_bytes(out)
    with pytest.raises(OutputError, match="belongs to another run"):
        run_preprocess(pool.path, out)
    with pytest.raises(OutputError, match="this input lies where results are written"):
        run_preprocess(out / "fcs", out, beads="none", overwrite=True)
    assert read_output_bytes(out) == written
    run_preprocess(pool.path, out, overwrite=True)
    assert [path.name for path in (out / "fcs").iterdir()] == ["pool.fcs"]


def test_an_empty_file_is_accounted_for_and_other_formats_are_refused(pool, tmp_path):
    result = run_preprocess([pool.path, write_acquisition(tmp_path / "empty.fcs", pool.events[:0])])
    assert len(read_events(result, "empty")) == 0 and result.samples["sample_id"].tolist() == ["pool"]
    assert result.warnings == ["empty: no event is kept, so no FCS file is written"]
    write_fcs(tmp_path / "flow.fcs", np.ones((3, 2)), ["FSC-A", "FITC-A"])
    with pytest.raises(InputError, match=r"(?s)no mass channels.*is not an FCS file"):
        run_preprocess([tmp_path / "flow.fcs", pool.matrix])


def test_the_plain_script_of_the_benchmark_does_the_same_job(tmp_path):
    workspace = speed.Workspace(tmp_path, 5000)
    raw, matrix = workspace.write_pool(10_000), speed.acquisitions.create_spillover()
    square = matrix.build_square_matrix(speed.acquisitions.MASSES)
    kept_count = speed.plain_script.preprocess_file(
        raw / "0.fcs", workspace.out, workspace.acquisition.codes, square
    )
    assert kept_count == pytest.approx(run_preprocess(raw, key=workspace.key).kept_count, rel=0.01)
