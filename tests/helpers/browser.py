"""A page in Chromium."""

import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright


@pytest.fixture
def page():
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not installed")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=program).new_page()
        expect.set_options(timeout=30_000)
        yield page
