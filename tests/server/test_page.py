"""The chat page, in Chromium."""

import itertools
import time

import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.helpers.serving import eventually, in_thread
from tests.helpers.vision import original_llava

MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"


@pytest.mark.browser
def test_a_chat_with_a_key_an_image_and_a_stop_shows_model_text_as_text(page, tmp_path, monkeypatch):
    Image.new("RGB", (40, 40), "red").save(tmp_path / "red.png")
    asked = []
    faults = []
    multimodal_items = []
    page.on("request", lambda request: asked.append(request.url))
    page.on("pageerror", lambda error: faults.append(error))
    with in_thread(original_llava(tmp_path / "llava"), {"api_keys": ["secret"]}) as api:
        script = itertools.cycle(api.service.tokenizer.encode_piece(MARKUP))

        def recite(sequence, logits):
            multimodal_items.append(len(sequence.multimodal_items))
            time.sleep(0.02)
            return next(script)

        monkeypatch.setattr("snugfit.engine.core._sample_next_token", recite)
        page.goto(api.url)
        page.get_by_label("API key").fill("secret")
        page.get_by_label("Message").click()
        expect(page.locator("#memory")).to_contain_text("weights")
        page.locator("#files").set_input_files(tmp_path / "red.png")
        expect(page.locator("#attached img")).to_be_visible()
        page.get_by_label("Message").fill(MARKUP.upper())
        page.keyboard.press("Enter")
        expect(page.locator(".assistant p")).to_contain_text(MARKUP)
        page.get_by_role("button", name="Stop").click()
        expect(page.locator(".speed")).to_contain_text("a second, stopped")
        eventually(api.is_idle)
        assert page.locator("#turns b, .assistant img").count() == 0 and set(multimodal_items) == {1}

        page.get_by_label("Message").fill("long " * 400)
        page.get_by_role("button", name="Send").click()
        expect(page.get_by_role("alert")).to_contain_text("the context holds")
        expect(page.get_by_label("Message")).not_to_be_empty()
    assert not faults and all(url.startswith((api.url, "data:")) for url in asked)
