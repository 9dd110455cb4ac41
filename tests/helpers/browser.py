"""A page in Chromium."""

import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright


@pytest.fixture
def page():
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not program:
        if os.environ.get("CI"):
            pytest.fail("Chromium is not installed")
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=program).new_page()
        expect.set_options(timeout=30_000)
        yield page
