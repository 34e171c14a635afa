"""The report's size, the time that it adds to a run, and the time that a browser takes to open it.

    python -m benchmarks.report [--shapes 16x10000 500x2000 2000x1000]

A shape is simulated samples x cells. The browser is the `chromium` on PATH, headless.
"""

from __future__ import annotations

import argparse
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from playwright.sync_api import sync_playwright

import dgcytof
from benchmarks.common.timing import build_environment
from dgcytof.simulate import write_study

_NEXT_FRAME = "new Promise(done => requestAnimationFrame(() => setTimeout(() => done(performance.now()))))"
_MILESTONES = """[
    performance.getEntriesByName("first-contentful-paint")[0].startTime,
    performance.getEntriesByType("navigation")[0].domContentLoadedEventEnd,
]"""


def measure_load_seconds(path: Path) -> list[float]:
    """Until the summary shows, the controls work, and the map is on the screen, in a new browser."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1400, "height": 900})
        page.wait_for_timeout(1000)  # The browser's own start is not the page's.
        page.goto(path.as_uri())
        page.wait_for_function("() => document.querySelector('#map[aria-busy=false] .point')")
        map_drawn = page.evaluate(_NEXT_FRAME)
        return [milliseconds / 1000 for milliseconds in (*page.evaluate(_MILESTONES), map_drawn)]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--shapes", nargs="+", default=["16x10000", "500x2000", "2000x1000"])
    shapes = [tuple(map(int, shape.split("x"))) for shape in parser.parse_args(arguments).shapes]
    print("| Cohort | Page | Added to the run | Summary shows | Controls work | Map drawn |")
    print("| --- " * 6 + "|")
    with TemporaryDirectory() as scratch:
        model = Path(scratch) / "model"
        for samples, cells in shapes:
            directory = Path(scratch) / f"{samples}x{cells}"
            study = write_study(directory, samples=samples, cells=cells)
            if not model.exists():
                dgcytof.train(study.reference, model, overrides=["method.network.batches=2000"])
            # A new process, so that the report pays for its own imports.
            paths = ["--model", model, "--samples", study.sheet, "--out", directory / "results"]
            command = [sys.executable, "-m", "dgcytof", "annotate", study.cohort, *paths]
            subprocess.run(list(map(str, command)), check=True, capture_output=True, env=build_environment())
            page = directory / "results" / "report.html"
            seconds = [dgcytof.Results(page.parent).run["seconds"]["report"], *measure_load_seconds(page)]
            times = " | ".join(f"{value:.1f} s" for value in seconds)
            print(
                f"| {samples:,} samples of {cells:,} cells | {page.stat().st_size / 1e6:.1f} MB | {times} |"
            )


if __name__ == "__main__":
    main()
