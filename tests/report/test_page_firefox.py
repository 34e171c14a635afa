"""The pages in a stock Firefox, in its narrowest window."""

import base64

import pytest
from browsers import (
    find_pixels,
    launch_firefox,
    read_pdf_pages,
    render_pdf_page,
    requires_firefox,
    requires_poppler,
)

from dgcytof.report.cohort import read_cohort

pytestmark = requires_firefox
TAB, ARROW_DOWN = "\ue004", "\ue015"


@pytest.fixture(scope="module")
def firefox(faulty_results, tmp_path_factory):
    with launch_firefox(tmp_path_factory.mktemp("profile")) as browser:
        browser.send_command("WebDriver:SetWindowRect", width=500, height=800)
        browser.send_command("WebDriver:Navigate", url=(faulty_results.directory / "report.html").as_uri())
        yield browser


def test_figures_are_legible_and_the_map_is_labelled(firefox, faulty_results):
    assert firefox.evaluate("checks.findPageFaults()") == []
    labels = firefox.evaluate("checks.measureMapLabels()")
    expected = faulty_results.frequencies.query("cells > 0 and population not in ('ungated', 'unassigned')")[
        "population"
    ]
    assert set(expected) <= {label["name"] for label in labels if label["is_inside"]}


def test_keyboard_reads_values(firefox):
    firefox.send_keys("[data-figure=quality] [data-save=png]", TAB + ARROW_DOWN)
    assert "(2 of 5;" in firefox.evaluate("document.getElementById('readout').textContent")


@requires_poppler
def test_printed_page_has_every_figure(firefox, faulty_results, tmp_path):
    path = tmp_path / "report.pdf"
    path.write_bytes(base64.b64decode(firefox.send_command("WebDriver:Print")))
    pages = read_pdf_pages(path)
    assert all(title in "".join(pages) for title in ("Shift (arcsinh)", "Share of cells", "Mean Spearman"))
    (map_index,) = [index for index, text in enumerate(pages) if "UMAP 1" in text]
    cohort = read_cohort(faulty_results)
    colour = cohort.groups[cohort.totals[:-1].argmax()].colour
    assert len(find_pixels(render_pdf_page(path, map_index), colour)) > 400
