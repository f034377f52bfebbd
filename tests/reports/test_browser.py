"""Pages in a real browser. Set SIO_SCREENSHOTS to a folder to keep pictures of them."""

import os
import shutil
from pathlib import Path

import pytest

import sio
from sio.evaluation.results import Evaluation

from conftest import write_rows
from scripted import asked, audit

playwright = pytest.importorskip("playwright.sync_api")
MARKUP = '"><img src=x onerror=alert(1)>'
LABELS = [MARKUP, *(f"a_rather_long_name_for_intent_number_{n}" for n in range(76))]


@pytest.fixture(scope="module")
def browser():
    installed = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    with playwright.sync_playwright() as driver:
        if not (installed or Path(driver.chromium.executable_path).exists()):
            pytest.skip("needs Chromium or Chrome")
        yield driver.chromium.launch(executable_path=installed)


@pytest.fixture(scope="module")
def pages(browser, tmp_path_factory):
    def answer(body):
        number = int(asked(body).split()[0])
        return LABELS[(number + (number % 3 == 0 and body["messages"][1]["content"] == "a")) % 77]

    folder = tmp_path_factory.mktemp("pages")
    rows = [{"text": f"{n} {MARKUP} {'x' * 90}", "label": LABELS[n % 77]} for n in range(77)]
    demos = write_rows(folder / "demos.jsonl", [{"text": t, "label": LABELS[1]} for t in "ab"])
    for name, own in {"labelled": rows, "unlabelled": [{"text": row["text"]} for row in rows[:20]]}.items():
        data = write_rows(folder / f"<b>{name}.jsonl", own)
        audit(answer, test_data=data, demos=demos, labels=LABELS, out=folder / name)
    sio.compare(*[folder / "labelled"] * 3, out=folder / "comparison")
    return folder


@pytest.mark.parametrize("width", [360, 1100])
@pytest.mark.parametrize("name", ["labelled", "unlabelled", "comparison"])
def test_a_page_leads_with_its_verdict_and_fits_the_screen(browser, pages, name, width):
    page, requests = browser.new_page(viewport={"width": width, "height": 740}), []
    page.on("request", lambda request: requests.append(request.url))
    page.goto((pages / name / "report.html").as_uri())
    assert (
        3 <= page.locator(".figure").count() <= 4 and page.locator(".figure").first.bounding_box()["y"] < 600
    )
    assert page.locator("details").count() > 2 and not page.locator("details[open]").count()

    page.evaluate("document.querySelectorAll('details').forEach(details => details.open = true)")
    if kept := os.environ.get("SIO_SCREENSHOTS"):
        page.screenshot(path=Path(kept) / f"{name}-{width}.png", full_page=True)
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert (
        MARKUP in page.inner_text("body") and not page.locator("img, script").count() and len(requests) == 1
    )
    if name == "labelled":
        assert page.inner_text(".command") == Evaluation.load(pages / name).advice.commands["predict"]
        matrix = page.locator(".matrix")
        matrix.evaluate("box => box.scrollTo(9999, 9999)")
        frame, label, cell = (
            own.bounding_box() for own in (matrix, matrix.locator("th").last, matrix.locator("td").last)
        )
        assert matrix.locator("tr").count() == 78 and label["x"] == frame["x"]
        assert label["x"] + label["width"] < cell["x"] < width
    page.close()
