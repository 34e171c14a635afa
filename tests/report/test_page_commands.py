"""The pages of `compare` and `preprocess` have what the shared page code gives every figure."""

from browsers import click_download, open_page, read_svg_texts, requires_chromium

import dgcytof
from benchmarks.preprocess import acquisitions

pytestmark = requires_chromium
PHONE = 390, 800


def test_comparison_page_is_legible_and_saves_a_panel_with_its_title(chromium, results, tmp_path):
    dgcytof.compare(results.directory, "condition", tmp_path, overrides=["compare.state=false"])
    with open_page(chromium, tmp_path / "report.html", size=PHONE) as page:
        assert page.evaluate("checks.findPageFaults()") == []
        panel = page.locator(".panels > div").first
        title = panel.locator("h3").inner_text().partition(" adjusted p")[0]
        texts = read_svg_texts(click_download(page, panel.locator("[data-save=svg]")))
        assert title.replace(" ", "") in [text.replace(" ", "") for text in texts]


def test_preprocessing_page_is_legible(chromium, tmp_path):
    acquisition = acquisitions.simulate_acquisition(12_000)
    dgcytof.preprocess(
        acquisitions.write_acquisition(tmp_path / "pool.fcs", acquisition.events, cyt="Helios"),
        tmp_path / "out",
        key=acquisitions.write_key(tmp_path / "key.csv", acquisition.codes),
        spillover=acquisitions.write_matrix(tmp_path / "matrix.csv"),
        device="cpu",
    )
    with open_page(chromium, tmp_path / "out" / "report.html", size=PHONE) as page:
        assert page.evaluate("checks.findPageFaults()") == []
        assert page.locator("figure").count() == 6
