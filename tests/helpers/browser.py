"""A page in Chromium."""

import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

PHONE = {"width": 360, "height": 640}


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not program:
        if os.environ.get("CI"):
            pytest.fail("Chromium is not installed")
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        expect.set_options(timeout=30_000)
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def page(browser):
    with browser.new_context() as context:
        yield context.new_page()


def overflowing(page, selector="body *"):
    """The elements that reach past a side of the screen."""
    script = """elements => elements
        .map(element => [element.outerHTML, element.getBoundingClientRect()])
        .filter(([, box]) => box.left < 0 || box.right > innerWidth)"""
    return page.locator(selector).evaluate_all(script)
