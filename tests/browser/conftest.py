"""A real Chromium. Any error in the console, and any request but for the report itself, fails the test."""

import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

import replaycli

OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@pytest.fixture(scope="session")
def browser():
    with sync_playwright() as playwright:
        # Without either, Playwright looks for the one that `playwright install chromium` brings.
        path = os.environ.get("CHROMIUM") or shutil.which("chromium")
        yield playwright.chromium.launch(executable_path=path, args=OFFLINE)


@pytest.fixture
def visit(browser, tmp_path):
    """Makes a report, and gives its open page."""
    contexts, complaints = [], []

    def visit(source, address="", *, width=1366, scheme="light", touch=False, **options):
        url = replaycli.report(source, tmp_path / "report.html", **options).path.as_uri()
        contexts.append(
            browser.new_context(viewport={"width": width, "height": 800}, color_scheme=scheme, has_touch=touch)
        )
        page = contexts[-1].new_page()
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", lambda error: complaints.append(error.stack))
        page.on("request", lambda sent: sent.url.startswith((url, "data:")) or complaints.append(sent.url))
        page.goto(f"{url}#{address}")
        return page

    yield visit
    for context in contexts:
        context.close()
    assert complaints == []
