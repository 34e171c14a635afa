"""The demo, and the manual's examples: code blocks that open with `bash run` or `python run`.

A page's blocks run in order, in a directory that holds the demo's output. To save time, `dgcytof` commands
run in this process and on one worker, and training is cut short.
"""

import contextlib
import io
import re
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import f1_score

import dgcytof
from benchmarks.ungated.tutorial import compute_shares, read_published_shares
from dgcytof.cli import main
from dgcytof.stages.classification import training

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(r"^```(bash|python) run\n(.*?)^```", re.MULTILINE | re.DOTALL)
COMMAND = re.compile(r"^dgcytof ((?:.*\\\n)*.*)\n", re.MULTILINE)
PAGES = [
    page for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]) if BLOCK.search(page.read_text())
]
SMALL = ["demo.samples=4", "demo.cells=5000"]


@contextlib.contextmanager
def short_training(batches):
    real = training.train_network

    def shortened(values, label, populations, network, *rest):
        return real(
            values, label, populations, replace(network, batches=min(network.batches, batches)), *rest
        )

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(training, "train_network", shortened)
        patch.setattr("dgcytof.backends.worker_plan.get_thread_count", lambda settings: settings.workers or 1)
        yield


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    """The demo's directory, and what it printed."""
    directory = tmp_path_factory.mktemp("examples") / "demo"
    with short_training(600), contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main(["demo", "--out", str(directory), *SMALL]) == 0
    return directory, printed.getvalue()


def test_the_demo_ends_with_its_planted_population(demo, tmp_path):
    from dgcytof.simulate import write_study

    directory, printed = demo
    cluster, f1 = re.search(
        r"Found the planted population as (\w+), with F1 ([\d.]+)", printed.splitlines()[-1]
    ).groups()
    study = write_study(tmp_path, samples=4, cells=5000)
    planted = np.concatenate(list(study.truth.values())) == study.populations.index(study.planted)
    cells = pd.concat(
        pd.read_parquet(directory / "results" / "cells" / f"{name}.parquet") for name in study.truth
    )
    assert float(f1) == pytest.approx(f1_score(planted, cells["population"] == cluster), abs=1e-3)
    assert float(f1) > 0.8


def test_the_demo_runs_twice_and_says_so_when_it_finds_nothing(tmp_path):
    quick = ["demo.samples=2", "demo.cells=2000", "method.network.batches=20", "method.network.steps=0"]
    for _ in range(2):
        done = dgcytof.demo(tmp_path, overrides=[*quick, "discovery.enabled=false", "report.enabled=false"])
    assert not done.found
    assert "was not found" in str(done)


def shell(script):
    return subprocess.run(["bash", "-euc", script], check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_examples_run(page, demo, tmp_path, monkeypatch, request):
    if page.name == "tutorial.md":
        study = request.getfixturevalue("shared_data") / "donors" / "poised.parquet"
        (tmp_path / study.name).symlink_to(study)
        (tmp_path / "bcrxl").symlink_to(study.parents[1] / "cohort" / "bcrxl")
    shutil.copytree(demo[0], tmp_path / "demo")
    monkeypatch.chdir(tmp_path)
    names = {}
    with short_training(300 if page.name == "tutorial.md" else 40):
        for language, code in BLOCK.findall(page.read_text()):
            if language == "python":
                exec(compile(code, str(page), "exec"), names)
                continue
            for index, text in enumerate(COMMAND.split(code)):
                if index % 2:
                    assert main(shell(rf"printf '%s\0' {text}").split("\0")[:-1]) == 0, text
                else:
                    shell(text)
    if page.name == "tutorial.md":
        labels, is_nk = names["labels"], names["is_nk"]
        assert (labels["status"][is_nk] == "novel").mean() > 0.9
        assert (labels["population"] == names["gates"])[~is_nk].mean() > 0.9
        published = read_published_shares(study.parents[1])
        shares = compute_shares(dgcytof.Results("labelled"), published)
        assert (shares - published).abs().mean(axis=None) < 2.5
        assert shares.corrwith(published)[["CD4 T-cells", "CD8 T-cells", "NK cells"]].min() > 0.85
