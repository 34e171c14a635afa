"""The pages in a real headless browser."""

import json
import shutil

import numpy as np
import pytest
from browsers import (
    click_download,
    decode_image,
    find_pixels,
    launch_chromium,
    locate_figure,
    open_page,
    read_svg_texts,
    requires_chromium,
    wait_until_drawn,
)
from synthetic_run import MARKUP_NAME, build_synthetic_run

from dgcytof import OutputError
from dgcytof.backends import select_backend
from dgcytof.conf.settings import Settings
from dgcytof.core.errors import InputError
from dgcytof.report import build_evaluation_figures, save_figures, write_evaluation_page, write_report
from dgcytof.report.cohort import read_cohort
from dgcytof.report.palette import NOVEL_COLOURS, STATUS_COLOURS
from dgcytof.workflows.promote import read_names

pytestmark = requires_chromium
MAP = "document.querySelector('#map .plot')"


@pytest.fixture
def browser():
    """One per test, since a browser's pages share its graphics process."""
    with launch_chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    run = build_synthetic_run(tmp_path_factory.mktemp("run"), cells=1500)
    write_report(run, select_backend("cpu"), Settings())
    return run


def capture_map(page):
    """The map as the screen shows it, without the list beside it."""
    wait_until_drawn(page, "#map")
    return decode_image(page.screenshot(clip=page.locator("#map .plot").bounding_box()))


def test_map_is_drawn_and_responds_to_controls(browser, run):
    colours = [group.colour for group in read_cohort(run).groups]
    with open_page(browser, run.directory / "report.html") as page:
        page.check("[value=umap_height]")
        assert MARKUP_NAME in wait_until_drawn(page, "#map").locator(".annotation-text").all_text_contents()
        labels = page.evaluate("checks.measureMapLabels()")
        page.uncheck("#map-labels")
        start = capture_map(page)
        origin = [page.locator("#map .plot").bounding_box()[axis] for axis in "xy"]
        for label, colour in ((labels[0], colours[0]), (labels[1], colours[1])):
            distances = np.abs(find_pixels(start, colour)[:, ::-1] + origin - label["tip"]).max(axis=1)
            assert distances.min() < 4, label
        assert min(len(find_pixels(start, code)) for code in (colours[0], colours[1], NOVEL_COLOURS[0])) > 30

        box = page.locator("#map .plot").bounding_box()
        y, x = np.median(find_pixels(start, colours[0]), axis=0)
        page.mouse.move(box["x"] + x, box["y"] + y, steps=2)
        assert page.locator("#map .hovertext").text_content().startswith(f"{MARKUP_NAME}Status: ")

        def get_camera():
            """Where the camera is, and how large the box is drawn."""
            scene = page.evaluate(
                f"(({{ camera, aspectratio }}) => [camera.eye, aspectratio])({MAP}._fullLayout.scene)"
            )
            return np.array([[part[axis] for axis in "xyz"] for part in scene])

        first = get_camera()
        # The drag spans several frames, and repeats until the camera has moved.
        for _ in range(5):
            page.mouse.move(box["x"] + x, box["y"] + y)
            page.mouse.down()
            for step in (40, 80, 120):
                page.evaluate("new Promise(requestAnimationFrame)")
                page.mouse.move(box["x"] + x + step, box["y"] + y)
            page.evaluate("new Promise(requestAnimationFrame)")
            page.mouse.up()
            if np.linalg.norm(get_camera()[0] - first[0]) > 0.2:
                break
        offset = page.evaluate("scrollY")
        page.mouse.wheel(0, 40)
        page.wait_for_function(f"() => scrollY === {offset + 40}")
        np.testing.assert_array_equal(get_camera()[1], first[1])
        page.keyboard.down("Control")
        page.mouse.wheel(0, -300)
        page.keyboard.up("Control")
        page.wait_for_function(f"() => {MAP}._fullLayout.scene.aspectratio.x > {first[1, 0]}")
        page.mouse.move(0, 0)
        page.get_by_role("checkbox", name=MARKUP_NAME).uncheck()
        image = capture_map(page)
        assert np.linalg.norm(get_camera()[0] - first[0]) > 0.2
        assert (get_camera()[1] > first[1]).all()
        assert len(find_pixels(image, colours[0])) == 0 < len(find_pixels(image, colours[1]))

        page.click("#reset-view")
        page.click("#show-all")
        np.testing.assert_allclose(
            capture_map(page), start, atol=3
        )  # The frame's corners blend a little differently.
        page.get_by_label("Show only novel_1").click()
        image = capture_map(page)
        assert len(find_pixels(image, colours[1])) == 0 < len(find_pixels(image, NOVEL_COLOURS[0]))

        page.get_by_role("checkbox", name="novel_1").uncheck()
        assert len(find_pixels(capture_map(page), NOVEL_COLOURS[0])) == 0

        page.check("[value=umap_3d]")
        page.click("#show-all")
        page.select_option("#colour-by", label="Status")
        image = capture_map(page)
        assert {len(find_pixels(image, code)) for code in set(colours) - set(STATUS_COLOURS.values())} == {0}
        assert len(find_pixels(image, STATUS_COLOURS["known"])) > 300
        picture = decode_image(click_download(page, page.locator("#map [data-save=png]")).read_bytes())
        assert len(find_pixels(picture, STATUS_COLOURS["known"])) > 3000

        page.check("[value=umap_2d]")
        for label, level in (("Sample", "donor 5"), ("condition", "stimulated")):
            page.select_option("#colour-by", label=label)
            assert {MARKUP_NAME, level} <= set(
                wait_until_drawn(page, "#map").locator(".legendtext").all_text_contents()
            )
        page.select_option("#colour-by", label="CD2")
        page.get_by_label("Show only Population 1").click()
        actual_values = page.evaluate(f"{MAP}.data[0].marker.color")
        cells = run.truth[run.truth["group"] == "Population 1"]
        np.testing.assert_allclose(sorted(actual_values), sorted(cells["CD2"]), atol=0.03)  # a byte a value


def test_names_are_escaped_and_promote_reads_the_saved_sheet(browser, run):
    with open_page(browser, run.directory / "report.html", webgl=False) as page:
        page.click("[value=umap_3d]")
        assert wait_until_drawn(page, "#map").locator(".point").count() == len(run.truth)
        assert page.is_visible("#no-webgl")
        assert f"like {MARKUP_NAME}, but CD1 high" in page.inner_text("#found")
        assert "one sample" in page.inner_text("#novel_2")
        assert "one sample" not in page.inner_text("#novel_1")
        for name in ("novel_1", "medians", "frequencies", "frequencies_by_population", "homology"):
            assert any(
                MARKUP_NAME in text for text in locate_figure(page, name).locator("text").all_text_contents()
            ), name
        assert MARKUP_NAME in read_svg_texts(
            click_download(page, locate_figure(page, "medians").locator("[data-save=svg]"))
        )

        page.select_option("#frequencies-variant", "day")
        titles = locate_figure(page, "frequencies").locator(".annotation-text").all_text_contents()
        assert titles == ["day 8", "day 9", "day 10"]
        assert "day 10" in locate_figure(page, "frequencies_by_population").text_content()

        def enter_name(cluster, text):
            page.fill(f"#{cluster} .naming input", text)
            return page.inner_text(f"#{cluster} output")

        formula_name = '=γδ T, "new"'
        assert enter_name("novel_1", formula_name) == "A new population."
        assert enter_name("novel_2", formula_name.lower()) == "A new population, merged with novel_1."
        assert "Choose another" in enter_name("ungated_1", "Unassigned")
        assert page.is_disabled("#save-names")
        assert enter_name("ungated_1", MARKUP_NAME) == f"Adds to the population {MARKUP_NAME}."
        page.click("#novel_2 .naming button")
        assert page.inner_text("#novel_2 output").startswith("Dismissed")

        page.reload()
        sheet = shutil.copy(click_download(page, page.locator("#save-names")), run.directory / "names.csv")
    assert "\"'=" in sheet.read_text("utf-8")
    assert read_names(sheet, run) == {"novel_1": formula_name, "ungated_1": MARKUP_NAME}
    other = build_synthetic_run(run.directory, cells=300)
    other.run["run_id"] = "4567"
    with pytest.raises(InputError, match="different run"):
        read_names(sheet, other)


def test_the_page_of_a_real_run(browser, results):
    with open_page(browser, results.directory / "report.html") as page:
        assert "20,000 cells in 4 samples" in page.inner_text(".lead")
        assert locate_figure(page, "novel_1").locator(".point").count() > 300
    assert str(results.directory.parent) not in (results.directory / "report.html").read_text("utf-8")


@pytest.fixture(scope="module")
def evaluation(tmp_path_factory):
    directory = tmp_path_factory.mktemp("evaluation")
    scores = {"cells": 100, "precision": 0.9, "recall": 0.8, "f1": 0.85}
    metrics = dict.fromkeys(["weighted_f1", "macro_f1", "ari", "fmi", "v_measure"], 0.87654) | {
        "cells": 200,
        "split": "Split by sample.",
        "notes": [f"{MARKUP_NAME} is small."],
        "populations": [
            scores | {"population": MARKUP_NAME, "roc_auc": 0.95},
            scores | {"population": "2", "roc_auc": None},
        ],
        "confusion": {"labels": [MARKUP_NAME, "2"], "counts": [[83, 17], [0, 100]]},
        "hidden": [{"population": MARKUP_NAME, "cells": 100, "found": True, "f1": 0.7}],
    }
    (directory / "metrics.json").write_text(json.dumps(metrics))
    (directory / "curves.json").write_text(json.dumps({MARKUP_NAME: {"fpr": [0, 0.1, 1], "tpr": [0, 1, 1]}}))
    return directory


def test_the_evaluation_page(browser, evaluation):
    with open_page(browser, write_evaluation_page(evaluation)) as page:
        assert "0.8765" in page.inner_text(".score")
        assert "1 of 1 found" in page.inner_text("#hidden")
        assert {MARKUP_NAME, "83", "17"} <= set(
            locate_figure(page, "confusion").locator("text").all_text_contents()
        )
        assert locate_figure(page, "roc").locator(".legendtext").all_text_contents() == [
            f"{MARKUP_NAME} (0.9500)"
        ]
        assert locate_figure(page, "roc").locator(".scatterlayer .js-line").count() == 1


def test_python_saves_figures(evaluation, tmp_path):
    confusion, roc = save_figures(build_evaluation_figures(evaluation), tmp_path)
    assert {MARKUP_NAME, "83"} <= set(read_svg_texts(confusion))
    assert "False positive rate" in read_svg_texts(roc)
    roc.write_text("edited")
    figures = build_evaluation_figures(evaluation)
    save_figures({"confusion": figures["roc"]}, tmp_path)
    assert "False positive rate" in read_svg_texts(confusion)
    with pytest.raises(OutputError, match=r"roc\.svg: .*modified"):
        save_figures({"roc": figures["confusion"]}, tmp_path)
    assert roc.read_text() == "edited"
