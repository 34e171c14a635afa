"""What pages and figures must do in Chromium: fit, print, save, give its values, and keep typed names."""

import csv
import re
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from browsers import (
    click_download,
    decode_image,
    find_pixels,
    locate_figure,
    open_page,
    read_pdf_pages,
    read_svg_texts,
    render_pdf_page,
    requires_chromium,
    requires_poppler,
    wait_until_drawn,
)
from synthetic_run import MARKUP_NAME

from dgcytof.report import write_evaluation_page
from dgcytof.report.cohort import read_cohort

pytestmark = requires_chromium
RESIDUAL_GROUPS = {"other ungated", "unassigned"}
PHONE, SMALL_WINDOW = (390, 800), (1024, 700)


@pytest.fixture(scope="module")
def page(chromium, crowded_run):
    with open_page(chromium, crowded_run.directory / "report.html", size=SMALL_WINDOW) as page:
        yield page


@pytest.fixture(scope="module")
def colours(crowded_run):
    cohort = read_cohort(crowded_run)
    return {
        group.name: group.colour for group, total in zip(cohort.groups, cohort.totals, strict=True) if total
    }


@pytest.fixture(scope="module")
def evaluation_page(chromium, large_evaluation):
    with open_page(chromium, write_evaluation_page(large_evaluation), size=SMALL_WINDOW) as page:
        yield page


@pytest.fixture
def map_page(page):
    """The shared page, whose window and map are reset afterwards."""
    yield page
    page.set_viewport_size({"width": SMALL_WINDOW[0], "height": SMALL_WINDOW[1]})
    page.evaluate(
        """() => {
          document.querySelector("[value=umap_2d]").checked = true;
          document.getElementById("colour-by").selectedIndex = 0;
          document.getElementById("reset-view").click();
          document.getElementById("show-all").click();
        }"""
    )


def measure_labels(page):
    """Return the map's labels by name, having checked that each is whole and clear of the others."""
    labels = page.evaluate("checks.measureMapLabels()")
    assert all(label["is_inside"] for label in labels)
    for one, other in combinations(labels, 2):
        overlap = np.minimum(one["box"], other["box"])[2:] - np.maximum(one["box"], other["box"])[:2]
        assert overlap.min() <= 1, (one, other)
    return {label["name"]: label for label in labels}


def assert_labels_point_at_clouds(page, labels, colours):
    image = decode_image(page.screenshot(style=".infolayer { visibility: hidden; }"))
    for name, label in labels.items():
        x, y = np.rint(label["tip"]).astype(int)
        assert len(find_pixels(image[y - 4 : y + 5, x - 4 : x + 5], colours[name])), name


def test_map_opens_in_2d_with_every_name_on_its_cloud(page, colours):
    labels = measure_labels(page)
    assert page.is_checked("[value=umap_2d]") and page.locator("#map canvas").count() == 0
    assert set(labels) >= set(colours) - RESIDUAL_GROUPS
    assert_labels_point_at_clouds(page, labels, colours)


def test_names_stay_on_their_clouds_when_zoomed_or_recoloured(map_page, colours):
    page, before = map_page, measure_labels(map_page)
    page.mouse.move(*before["Population 1"]["tip"])
    page.keyboard.down("Control")
    page.mouse.wheel(0, -100)
    page.keyboard.up("Control")
    page.wait_for_function(
        "() => document.querySelector('#map .plot').layout.xaxis.range.reduce((a, b) => b - a) < 2"
    )
    page.mouse.move(0, 0)
    zoomed = measure_labels(page)
    assert "Population 1" in zoomed and len(zoomed) < len(before)
    assert_labels_point_at_clouds(page, zoomed, colours)
    image = decode_image(page.locator("#map .plot").screenshot())
    assert {name for name, colour in colours.items() if len(find_pixels(image, colour)) > 300} <= set(
        zoomed
    ) | RESIDUAL_GROUPS
    page.select_option("#colour-by", label="Sample")
    assert set(measure_labels(page)) == set(zoomed)


def test_zoomed_height_view_is_saved_whole_with_labels_and_legend(map_page, crowded_run, colours):
    page = map_page
    # Off the screen, the map is not drawn, which spares software WebGL.
    locate_figure(page, "homology")
    page.evaluate(
        "document.querySelector('[value=umap_height]').click(), document.getElementById('zoom-in').click()"
    )
    with page.expect_download() as download:
        page.evaluate("document.querySelector('#map [data-save=svg]').click()")
    path = download.value.path()
    texts = read_svg_texts(path)
    assert {texts.count(name) for name in set(colours) - RESIDUAL_GROUPS} == {2}  # Label and legend.
    positions = re.findall(
        r'class="point" transform="translate\(([-\d.]+),([-\d.]+)\)', path.read_text("utf-8")
    )
    positions = np.array(positions, float)
    assert len(positions) == len(crowded_run.truth)
    assert (positions > 0).all() and (positions < [1100, 700]).all()


def test_two_tabs_keep_each_others_names_and_dismiss_is_undone(page):
    other = page.context.new_page()
    other.goto(page.url)
    page.fill("#novel_1 .naming input", "NK")
    other.fill("#novel_2 .naming input", "MAIT")
    page.fill("#novel_1 .naming input", "NKT")
    for tab in (page, other):
        tab.wait_for_function(
            "() => [...document.querySelectorAll('[data-cluster]')].map(i => i.value) == 'NKT,MAIT,'",
            polling=50,
        )
    other.click("#novel_2 .naming button")
    assert other.input_value("#novel_2 .naming input") == ""
    other.close()
    page.locator("#novel_2").get_by_role("button", name="Undo").click()
    assert page.input_value("#novel_2 .naming input") == "MAIT"
    assert page.inner_text("#named-count") == "2 of 3 named"


@pytest.mark.parametrize("width", [1024, 390])
def test_cluster_link_shows_its_title_name_box_and_cells(map_page, crowded_run, width):
    page = map_page
    page.set_viewport_size({"width": width, "height": 700})
    wait_until_drawn(page, "#map")
    page.click("#found a[href='#novel_2']")
    for selector in ("h3", ".naming input", "[data-show-on-map]"):
        assert page.locator(f"#novel_2 {selector}").evaluate("element => checks.isUncovered(element)"), (
            selector
        )
    page.click("#novel_2 [data-show-on-map]")
    assert 0 <= page.locator("#map").bounding_box()["y"] < 100
    assert [label["name"] for label in page.evaluate("checks.measureMapLabels()")] == ["novel_2"]
    sizes = page.evaluate("document.querySelector('#map .plot').data.map((trace) => trace.x.length)")
    assert sizes == np.bincount(crowded_run.truth["group"] == "novel_2").tolist()


def test_frequency_tooltip_has_one_percent_sign_and_the_count(page, crowded_run):
    cells = crowded_run.truth.query("sample == 'donor 2'")
    count = (cells["group"] == MARKUP_NAME).sum()
    figure = locate_figure(page, "frequencies")
    box = figure.locator(".barlayer .trace").first.locator(".point").nth(2).bounding_box()
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2, steps=2)
    expected = f"{MARKUP_NAME}: {round(100 * count / len(cells), 3):g}% ({count} cells)donor 2"
    assert figure.locator(".hovertext").text_content().startswith(expected)


def test_table_of_values_has_exact_counts(page, crowded_run):
    figure = locate_figure(page, "frequencies")
    figure.locator("summary").click()
    figure.get_by_label("Filter rows").fill("population 3 donor 4")
    expected = pd.crosstab(crowded_run.truth["group"], crowded_run.truth["sample"])
    figure.get_by_text("1 of 1 rows").wait_for()
    assert figure.locator("td").all_text_contents()[3] == str(expected.loc["Population 3", "donor 4"])
    with click_download(page, figure.get_by_text("Save as CSV")).open(encoding="utf-8-sig") as file:
        actual = {(row["Population"], row["Sample"]): int(row["Cells"]) for row in csv.DictReader(file)}
    assert actual == expected.rename({"ungated": "other ungated"}).stack().to_dict()
    figure.get_by_label("Filter rows").fill("")
    figure.locator("summary").click()


def test_keyboard_reads_a_plots_values(page, crowded_run):
    figure = locate_figure(page, "medians")
    figure.locator("[data-save=png]").focus()
    for key in ("Tab", "ArrowDown", "ArrowDown", "ArrowRight"):
        page.keyboard.press(key)
    name, value = re.match(r"(.*) · CD1: ([-\d.]+)", page.inner_text("#readout")).groups()
    cells = crowded_run.truth.query("group == 'Population 2'")
    assert (name, float(value)) == ("Population 2", pytest.approx(cells["CD1"].median(), abs=0.03))
    page.keyboard.press("Enter")
    assert figure.locator("th").nth(2).inner_text() == "CD1"
    page.keyboard.press("Enter")
    assert not figure.locator("table").is_visible()


def test_evaluation_lists_the_worst_first_with_headers_in_view(evaluation_page):
    page, rows = evaluation_page, evaluation_page.locator("#populations tbody tr")
    assert [" ".join(text.split()) for text in rows.first.locator("td").all_inner_texts()[:3]] == [
        *("Gate 31", "0.7097", "Gate 7 (40), Gate 2 (5)")
    ]
    assert rows.nth(1).locator("td").first.inner_text() == "Gate 7"
    rows.last.evaluate("row => row.scrollIntoView({ block: 'center' })")
    assert page.locator("#populations th").first.evaluate("header => checks.isUncovered(header)")

    figure = locate_figure(page, "confusion")
    page.evaluate("scrollBy(0, 500)")
    header = figure.locator(".column-names text").first
    assert header.text_content() == "Gate 31" and 40 < header.bounding_box()["y"] < 200
    assert figure.locator(".column-names").get_by_text("Labelled by the model").is_visible()
    assert figure.locator(".plot .xtick text").first.bounding_box()["y"] < 0


def test_saved_legend_is_whole(evaluation_page):
    path = click_download(evaluation_page, evaluation_page.locator("[data-figure=roc] [data-save=svg]"))
    assert sum(text.endswith("(0.9000)") for text in read_svg_texts(path)) == 40
    assert re.search(r'class="scrollbar"[^>]* height="0"', path.read_text("utf-8"))


@pytest.mark.parametrize("name", ["page", "evaluation_page"])
def test_figures_are_legible_on_a_phone(request, name):
    page = request.getfixturevalue(name)
    page.set_viewport_size({"width": PHONE[0], "height": PHONE[1]})
    try:
        assert page.evaluate("checks.findPageFaults()") == []
    finally:
        page.set_viewport_size({"width": SMALL_WINDOW[0], "height": SMALL_WINDOW[1]})


@requires_poppler
def test_printed_page_has_the_maps_cells_and_every_row(map_page, crowded_run, colours, tmp_path):
    map_page.evaluate("document.querySelector('[value=umap_3d]').checked = true")
    map_page.pdf(path=tmp_path / "report.pdf", format="A4")
    pages = read_pdf_pages(tmp_path / "report.pdf")
    (map_index,) = [index for index, text in enumerate(pages) if "UMAP 1" in text]
    image = render_pdf_page(tmp_path / "report.pdf", map_index)
    assert len(find_pixels(image, colours[MARKUP_NAME])) > 250  # Its swatch and label have about 150.
    text = "\n".join(pages)
    medians = text[text.index("Marker medians") : text.index("Frequencies per sample")]
    assert all(name in medians for name in (*crowded_run.model.populations, "novel_2", "Median"))
    panels = text[text.index("Frequencies per sample") : text.index("Homology before")]
    assert all(len(re.findall(rf"{name}\b", panels)) == 2 for name in crowded_run.model.populations[1:])
    assert map_page.locator(".printed").count() == 0


@requires_poppler
def test_printed_heat_map_repeats_its_headers_on_each_page(evaluation_page, tmp_path):
    evaluation_page.pdf(path=tmp_path / "scores.pdf", format="Letter")
    pages = [text for text in read_pdf_pages(tmp_path / "scores.pdf") if "Gated as" in text]
    assert len(pages) == 2 and all(
        "Labelled by the model" in text and "Share of the gate" in text for text in pages
    )
    assert "".join(pages).split().count("100") == 39  # The diagonal, but for gate 31.
