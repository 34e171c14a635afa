"""Reports of real runs that are far from the usual one."""

import numpy as np
import pandas as pd
import pytest

import dgcytof
from dgcytof.export.fcs import write_fcs
from dgcytof.report import render_run_summary
from dgcytof.simulate import marker_channels, simulate_cells


def annotate_samples(directory, model, samples, **settings):
    channels = marker_channels(32)
    for name, counts in samples.items():
        write_fcs(
            directory / f"{name}.fcs",
            counts,
            [channel.name for channel in channels],
            [channel.label for channel in channels],
        )
    results = dgcytof.annotate(
        directory, model, directory / "results", device="cpu", scale="counts", **settings
    )
    return results, (results.directory / "report.html").read_text("utf-8").partition('<script id="data"')[0]


@pytest.mark.parametrize("cells", [1, 2, 4])
def test_report_of_very_few_cells(model, tmp_path, cells):
    results, page = annotate_samples(tmp_path, model, {"tiny": simulate_cells(cells)[0]})
    assert f"It has {cells} cell" in page
    assert "No new cluster was found" in page
    assert sum(len(trace.x) for trace in results.figures()["umap_3d"].data) == cells


def test_no_cells_at_all(model, tmp_path):
    results, page = annotate_samples(tmp_path, model, {"blank": np.zeros((0, 32), np.float32)})
    assert "It has no events" in page
    assert results.figures() == {}


def test_empty_and_withheld_samples_with_discovery_off(model, tmp_path):
    counts = simulate_cells(3000)[0]
    samples = {"sound": counts, "blank": counts[:0], "scrambled": counts[:, ::-1].copy()}
    results, page = annotate_samples(tmp_path, model, samples, discovery={"enabled": False})
    assert "Discovery was off" in page
    assert "<b>2 samples</b> need a look" in page
    assert "the rest failed, are empty or were withheld" in page
    bars = results.figures()["frequencies"]
    assert bars.layout.xaxis.ticktext == ("sound",)
    expected = results.frequencies.query("sample == 'sound' and cells > 0").set_index("population")[
        "fraction"
    ]
    drawn = pd.Series({trace.name: trace.y[0] / 100 for trace in bars.data})
    np.testing.assert_allclose(drawn[expected.index], expected, atol=1e-5)


def test_failed_sample_is_reported_without_its_path(results):
    broken = dgcytof.Results(results.directory)
    failure = {"sample": "late", "events": 10, "error": f"{results.directory}/late.fcs: cut off"}
    broken.samples = pd.concat([results.samples, pd.DataFrame([failure])], ignore_index=True)
    summary = render_run_summary(broken)
    assert "<br>It could not be read: cut off" in summary and "late.fcs" not in summary
    assert "20,000 cells in 5 samples" in summary
    assert len(broken.figures(group_by="condition")["frequencies"].data[0].y) == 4
