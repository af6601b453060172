import runpy
import shutil

import pytest

from tests.support import ROOT, need, unavailable


@pytest.fixture(scope="session")
def demo():
    """The names in the README's script."""
    return runpy.run_path(str(ROOT / "scripts/make_readme_demo.py"))


@pytest.fixture(scope="module")
def chromium():
    need("playwright")
    return shutil.which("chromium") or unavailable("chromium is not on PATH")


@pytest.fixture(scope="module")
def browser(chromium, demo):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        started = playwright.chromium.launch(executable_path=chromium, args=demo["CHROMIUM_FLAGS"])
        yield started
        started.close()


@pytest.fixture
def visit(browser):
    """Open a page from disk. Any console message, dialog or other request fails the test."""
    contexts, trouble = [], []

    def open_page(path, width=1100, **options):
        size = {"width": width, "height": 800}
        contexts.append(browser.new_context(viewport=size, offline=True, **options))
        page = contexts[-1].new_page()
        page.on("console", lambda message: trouble.append(message.text))
        page.on("pageerror", lambda error: trouble.append(str(error)))
        page.on("dialog", lambda dialog: (trouble.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda sent: sent.url == path.as_uri() or trouble.append(sent.url))
        page.goto(path.as_uri())
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert trouble == []
