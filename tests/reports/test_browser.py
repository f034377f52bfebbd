"""Reports in a real browser. Set SIO_SCREENSHOTS to a folder to keep pictures of them."""

import os
import shutil
from pathlib import Path

import pytest
from audits import AUDITS, MARKUP, audited
from playwright.sync_api import sync_playwright

import sio

pytestmark = pytest.mark.slow

PHONE = 360
DESKTOP = 1100


@pytest.fixture(scope="module")
def browser():
    """Chromium on the PATH, or else the one that `playwright install chromium` fetches."""
    names = ("chromium", "chromium-browser", "google-chrome")
    installed = next(filter(None, map(shutil.which, names)), None)
    is_root = os.name == "posix" and os.geteuid() == 0  # Chromium's sandbox refuses to run as root
    with sync_playwright() as driver:
        if not (installed or Path(driver.chromium.executable_path).exists()):
            pytest.skip("needs Chromium or Chrome")
        yield driver.chromium.launch(executable_path=installed, chromium_sandbox=not is_root)


@pytest.fixture
def page(browser):
    page = browser.new_page()
    yield page
    page.close()


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.getbasetemp()


def unfold(page):
    page.evaluate("document.querySelectorAll('details').forEach(details => details.open = true)")


def top_of(page, selector):
    return page.locator(selector).first.bounding_box()["y"]


def check_fits_the_screen(page, folder, name):
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto((folder / "report.html").as_uri())
    assert not page.locator("details[open], script").count() and len(requests) == 1
    for width in (PHONE, DESKTOP):
        page.set_viewport_size({"width": width, "height": 740})
        if screenshots := os.environ.get("SIO_SCREENSHOTS"):
            page.screenshot(path=Path(screenshots) / f"{name}-{width}.png", full_page=True)
    unfold(page)
    for width in (DESKTOP, PHONE):
        page.set_viewport_size({"width": width, "height": 740})
        assert page.evaluate("document.documentElement.scrollWidth") <= width


@pytest.mark.parametrize("kind", AUDITS)
def test_an_audit_leads_with_two_figures_and_then_its_flips(page, root, kind):
    check_fits_the_screen(page, audited(kind, root).folder, kind)
    assert page.locator(".figure > b").all_inner_texts() == ["Disagreement", "Accuracy"]
    assert top_of(page, ".figure") < 300
    assert top_of(page, ".figure") < top_of(page, ".case") < top_of(page, ".chart")
    assert not page.locator("img").count()
    assert (MARKUP in page.inner_text("body")) == (kind in ("labels", "unlabelled"))


def test_a_comparison_fits_the_screen(page, root, tmp_path):
    sio.compare(*[audited("labels", root)] * 3, out=tmp_path)
    check_fits_the_screen(page, tmp_path, "comparison")
    assert page.locator(".figure").count() == 2 and top_of(page, ".figure") < 400
    assert MARKUP in page.inner_text("body") and not page.locator("img").count()


def test_a_runs_report_fits_the_screen(page, run):
    check_fits_the_screen(page, run, "run")
    assert page.evaluate("document.images.length > 1 && [...document.images].every(i => i.naturalWidth)")


def test_a_bars_length_is_its_share(page, root):
    evaluation = audited("judge", root)
    page.goto((evaluation.folder / "report.html").as_uri())
    bar = page.locator(".columns .bar").first
    share = bar.locator(".fill").bounding_box()["height"] / bar.bounding_box()["height"]
    assert share == pytest.approx(evaluation.metrics["first_position_share"].value, abs=0.01)


def test_a_wide_confusion_matrix_scrolls_and_keeps_its_labels_in_view(page, root):
    page.set_viewport_size({"width": PHONE, "height": 740})
    page.goto((audited("labels", root).folder / "report.html").as_uri())
    unfold(page)
    matrix = page.locator(".matrix")
    matrix.evaluate("box => box.scrollTo(9999, 9999)")
    label = matrix.locator("th").last.bounding_box()
    cell = matrix.locator("td").last.bounding_box()
    assert matrix.locator("tr").count() == 78 and label["x"] == matrix.bounding_box()["x"]
    assert label["x"] + label["width"] < cell["x"] < PHONE
