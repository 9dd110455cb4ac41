"""The chat page, in Chromium."""

import itertools
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import requests
from fastapi import Response
from PIL import Image
from playwright.sync_api import expect

import snugfit
from snugfit.engine.sequence import Sequence
from snugfit.server.errors import APIError
from snugfit.server.markdown import MAX_CHARACTERS, render_blocks
from tests.helpers.browser import PHONE, overflowing
from tests.helpers.page_server import PageServer
from tests.helpers.serving import encoded, eventually, in_thread
from tests.helpers.vision import original_llava

MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
CODE = "if a < b:\n\n    print('```')\n"
ANSWER = f"""# Plan

1. **One**, with [a link](https://example.test)
2. Two
   - nested

3. Loose

| Name | Size |
| --- | ---: |
| {"wide" * 40} | 1 |

````python
{CODE}````

> The end 😀
"""
RED = {"name": "red.png", "mimeType": "image/png", "buffer": encoded(Image.new("RGB", (40, 40), "red"))}


@pytest.fixture(scope="module")
def plan(llama):
    return {"model": "first"} | snugfit.plan(llama).to_dict() | {"image_tokens": 16}


@pytest.fixture
def server(page, plan):
    """The page is open on it. No script may fail, and none may break the content security policy."""
    faults = []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda message: "Security Policy" in message.text and faults.append(message.text))
    with PageServer(plan).running() as server:
        page.goto(server.url)
        expect(page.locator("#model")).to_contain_text("first")
        yield server
    assert not faults


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def requested_by(action, server):
    count = len(server.requests)
    action()
    return server.wait_for_request(count + 1)


def ask(page, server, question):
    page.get_by_label("Message").fill(question)
    return requested_by(lambda: page.keyboard.press("Enter"), server)


def exchange(page, server, question, answer):
    request = ask(page, server, question)
    server.finish(answer)
    expect(button(page, "Send")).to_be_visible()
    return request


def attach(page, file):
    page.locator("#files").set_input_files(file)
    expect(button(page, f"Remove {file['name']}")).to_be_visible()


def contents(request):
    return [message["content"] for message in request["messages"]]


def wait_until_rendered(page):
    expect(button(page, "Send")).to_be_visible()
    expect(page.locator(".plain:not(:empty)")).to_have_count(0)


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

        append = Sequence.append

        def recite(sequence, _):
            multimodal_items.append(len(sequence.multimodal_items))
            time.sleep(0.02)
            append(sequence, next(script))

        monkeypatch.setattr(Sequence, "append", recite)
        page.goto(api.url)
        page.get_by_label("API key").fill("secret")
        page.get_by_label("Message").click()
        expect(page.locator("#memory")).to_contain_text("weights")
        page.locator("#files").set_input_files(tmp_path / "red.png")
        expect(page.locator("#attached img")).to_be_visible()
        page.get_by_label("Message").fill(MARKUP.upper())
        page.keyboard.press("Enter")
        expect(page.locator(".answer")).to_contain_text(MARKUP)
        page.get_by_role("button", name="Stop").click()
        expect(page.locator(".ending")).to_have_text("Stopped.")
        expect(page.locator(".speed")).to_contain_text("a second")
        wait_until_rendered(page)
        eventually(api.is_idle)
        assert page.locator("#turns b, .assistant img").count() == 0 and set(multimodal_items) == {1}

        page.get_by_label("Message").fill("long " * 400)
        page.get_by_role("button", name="Send").click()
        expect(page.locator(".ending").last).to_contain_text("The context is full.")
        button(page, "Edit").click()
        expect(page.get_by_label("Message")).to_have_value(("long " * 400).strip())
        assert page.evaluate("localStorage.length") == 0 and not page.context.cookies()
    assert not faults and all(url.startswith((api.url, "data:")) for url in asked)


@pytest.mark.browser
def test_an_answer_that_fails_stays_with_its_reason_and_can_be_retried(page, server):
    ending = page.locator(".ending")
    first = ask(page, server, "Why?")
    server.write(content="Because")
    server.close()
    expect(ending).to_contain_text("The answer was cut off")

    page.route("**/completions", lambda route: route.abort(), times=1)
    button(page, "Retry").click()
    expect(ending).to_contain_text("The server cannot be reached")
    server.refusal = Response("<h1>Bad Gateway</h1>", 502)
    button(page, "Retry").click()
    expect(ending).to_have_text("The server answered with status 502.")
    expect(page.locator(".answer")).to_have_text("Because")

    requested_by(button(page, "Retry").click, server)
    server.write(content="Since")
    server.send(APIError(503, "The server is shutting down.").body)
    expect(ending).to_have_text("The server is shutting down.")
    expect(page.locator(".answer")).to_have_text("Since")

    assert requested_by(button(page, "Retry").click, server) == first
    server.finish("It is so.")
    expect(page.locator(".answer")).to_have_text("It is so.")
    expect(ending).to_be_hidden()
    expect(page.locator(".user")).to_have_text("Why?")


@pytest.mark.browser
def test_a_full_context_offers_to_forget_older_turns_which_stay_on_the_page(page, server):
    exchange(page, server, "q1", "a1")
    exchange(page, server, "q2", "a2")
    server.refusal = APIError(400, "The prompt is long.", "context_length_exceeded").response("/v1/chat/completions")
    ask(page, server, "q3")
    assert contents(requested_by(button(page, "Forget older turns").click, server)) == ["q2", "a2", "q3"]
    server.finish("half", "length")
    expect(page.locator(".ending").last).to_contain_text("The context is full.")
    assert contents(requested_by(button(page, "Forget older turns").click, server)) == ["q3"]
    expect(page.locator(".forgotten .answer")).to_have_text(["a1", "a2"])


@pytest.mark.browser
def test_a_reload_and_back_keep_the_chat_the_draft_and_a_partial_answer(page, server):
    attach(page, RED)
    exchange(page, server, "q1", "**a1**")
    sent = contents(ask(page, server, "q2"))
    server.write(content="half")
    expect(page.locator(".answer").last).to_have_text("half")
    page.get_by_label("Message").fill("draft")
    page.reload()
    expect(page.locator(".ending").last).to_contain_text("cut off")
    page.goto(f"{server.url}/chat.css")
    page.go_back()
    expect(page.locator(".answer strong")).to_have_text("a1")
    assert contents(requested_by(button(page, "Send").click, server)) == [*sent, "half", "draft"]
    button(page, "New chat").click()
    page.reload()
    assert contents(ask(page, server, "new")) == ["new"]


@pytest.mark.slow
@pytest.mark.browser
def test_a_chat_past_the_storage_quota_says_so_and_keeps_its_text(page, server):
    large = encoded(Image.new("RGB", (1300, 1300)), "BMP")
    attach(page, {"name": "large.bmp", "mimeType": "image/bmp", "buffer": large})
    exchange(page, server, "q1", "a1")
    expect(page.locator("#storage-problem")).to_contain_text("no room to store this chat's images")
    dialogs = []
    page.on("dialog", lambda dialog: (dialogs.append(dialog.type), dialog.accept()))
    page.reload()
    expect(page.locator(".user")).to_contain_text("large.bmp was too large to keep")
    assert contents(ask(page, server, "q2")) == ["q1", "a1", "q2"] and dialogs == ["beforeunload"]


@pytest.mark.browser
def test_the_panel_follows_a_restart_and_shows_each_gpu_of_each_rank(page, server, llama):
    page.clock.install()
    page.reload()
    expect(button(page, "Image")).to_be_visible()
    page.route("**/plan", lambda route: route.abort())
    page.clock.run_for(5000)
    expect(page.locator("aside")).to_contain_text("cannot be reached")
    expect(page.locator(".device")).to_have_count(0)
    page.unroute("**/plan")

    for options, num_ranks in [({}, 0), ({"tensor_parallel_size": 2, "pipeline_parallel_size": 2}, 4)]:
        plan = snugfit.plan(llama, gpu_memory=[8, 6, 4, 3], cpu_memory=16, **options)
        server.plan = {"model": f"second{num_ranks}"} | plan.to_dict()
        page.clock.run_for(5000)
        expect(page.locator("#model")).to_contain_text(server.plan["model"])
        expect(page.locator("#memory h2")).to_have_text([f"Rank {rank}" for rank in range(num_ranks)])
        gpus = [device for device in plan.devices if device["name"].startswith("cuda")]
        assert len(gpus) == 4
        for gpu in gpus:
            row = page.locator(".device", has_text=gpu["name"])
            expect(row).to_contain_text(f"of {gpu['budget_bytes'] / 2**30:.2f} GiB")
            filled = sum(segment.bounding_box()["width"] for segment in row.locator("i").all())
            whole = row.locator(".bar").bounding_box()["width"]
            assert filled == pytest.approx(whole * gpu["total_bytes"] / gpu["budget_bytes"], abs=10)
    expect(button(page, "Image")).to_be_hidden()


@pytest.mark.browser
def test_streamed_markdown_ends_as_if_rendered_whole_with_copy_and_folded_reasoning(page, server):
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.set_viewport_size(PHONE)
    ask(page, server, "q1")
    server.write(reasoning=MARKUP)
    expect(page.locator(".speed")).to_contain_text("Thinking")
    rng = random.Random(0)
    for start, end in itertools.pairwise([0, *sorted(rng.sample(range(1, len(ANSWER)), 12)), len(ANSWER)]):
        with page.expect_response("**/markdown") if end - start > end / 10 else nullcontext():
            server.write(content=ANSWER[start:end])
    server.finish()
    wait_until_rendered(page)
    streamed = page.locator(".markdown").inner_html().replace('<span class="plain"></span>', "")
    page.reload()
    wait_until_rendered(page)
    assert page.locator(".markdown").inner_html() == streamed

    expect(page.locator("ol ul li")).to_have_text("nested")
    expect(page.get_by_role("cell", name="1")).to_have_css("text-align", "right")
    assert not overflowing(page, "main, table, pre, button")
    button(page, "Copy code").click()
    expect(button(page, "Copied")).to_be_visible()
    assert page.evaluate("navigator.clipboard.readText()") == CODE
    page.evaluate("navigator.clipboard.writeText = undefined")  # as over plain HTTP
    button(page, "Copy").click()
    assert page.evaluate("navigator.clipboard.readText()") == ANSWER

    expect(page.get_by_text(MARKUP)).to_be_hidden()
    page.get_by_text("Reasoning").click()
    expect(page.get_by_text(MARKUP)).to_be_visible()
    assert ask(page, server, "q2")["messages"][1] == {"role": "assistant", "content": ANSWER, "reasoning": MARKUP}


@pytest.mark.browser
def test_a_selection_survives_text_that_changes_the_markup_around_it(page, server):
    ask(page, server, "q")
    server.write(content="- **chosen words")
    expect(page.locator("li")).to_have_text("**chosen words")
    page.locator("li").evaluate("item => getSelection().setBaseAndExtent(item.firstChild, 2, item.firstChild, 8)")
    for text, selector in [(" go** on", "strong"), ("\n\n- loose", "li p"), ("\n\na\n\nb\n\n# c", ".answer h1")]:
        server.write(content=text)
        expect(page.locator(selector).first).to_be_visible()
        assert page.evaluate("getSelection().toString()") == "chosen"
    server.finish(" end")
    wait_until_rendered(page)
    assert page.evaluate("getSelection().toString()") == "chosen"


@pytest.mark.browser
@pytest.mark.parametrize(("opening", "piece", "max_factor"), [("", "Some words.\n\n", 4), ("```\n", "a = b + 1\n", 18)])
def test_what_is_rendered_of_a_stream_is_linear_in_its_length(page, server, opening, piece, max_factor):
    script = """async ([opening, piece, count]) => {
        const { MarkdownView } = await import("./markdown-view.js");
        let characters = 0;
        window.setTimeout = (resume) => resume();  // as if the model were very slow
        window.fetch = async (_, { body }) => {
            const { text } = JSON.parse(body);
            characters += text.length;
            const blocks = text.split("\\n\\n").map((_, index) => ({ line: 2 * index, html: "<p>a</p>" }));
            return { ok: true, json: async () => ({ blocks }) };
        };
        const view = new MarkdownView(document.getElementById("turns"), opening);
        for (let index = 0; index < count; index++) {
            view.append(piece);
            await scheduler.yield();
        }
        return characters;
    }"""
    length = 1000 * len(piece)
    assert length * 0.9 < page.evaluate(script, [opening, piece, 1000]) < length * max_factor


@pytest.mark.browser
def test_an_answer_past_the_size_limit_is_rendered_in_parts_and_a_block_past_it_stays_text(page, server):
    paragraph = "**a** " + "word " * 1000 + "\n\n"
    exchange(page, server, "q", paragraph * 30 + "b " * MAX_CHARACTERS + "end")
    expect(page.locator(".note")).to_contain_text("The rest is shown as plain text")
    expect(page.locator(".answer strong")).to_have_count(30)
    text = page.locator(".markdown").text_content()
    assert text.count("b") == MAX_CHARACTERS and text.rstrip().endswith("end")


@pytest.mark.browser
def test_slips_of_the_hand_do_no_harm(page, server):
    for name, kind, reason in [("a.pdf", "application/pdf", "give a PNG"), ("a.png", "image/png", "cannot be read")]:
        page.locator("#files").set_input_files({"name": name, "mimeType": kind, "buffer": b"%PDF-1.7"})
        expect(page.get_by_role("alert")).to_contain_text(reason)
    expect(page.locator("#attached img")).to_have_count(0)

    attach(page, RED)
    page.get_by_label("Temperature").fill("9")
    button(page, "Send").click()
    expect(page.get_by_role("alert")).to_contain_text("from 0 to 2")
    page.get_by_label("Temperature").clear()
    assert "temperature" not in requested_by(button(page, "Send").dblclick, server)
    server.write(content="")
    expect(page.locator(".speed")).to_have_text("Reading…")
    button(page, "Stop").click()
    expect(page.locator(".ending")).to_contain_text("Stopped.")

    page.get_by_label("Temperature").fill("0")
    request = ask(page, server, "next")
    assert contents(request) == ["next"] and request["temperature"] == 0


@pytest.mark.browser
def test_the_keyboard_alone_removes_an_image_sends_stops_and_retries(page, server):
    message = page.get_by_label("Message")

    def press(*keys):
        for key in keys:
            page.keyboard.press(key)

    page.on("filechooser", lambda chooser: chooser.set_files(RED))
    expect(message).to_be_focused()
    press("Tab")
    expect(button(page, "Image")).to_be_focused()
    press("Enter")
    expect(page.locator("#attached img")).to_be_visible()
    press("Shift+Tab", "Shift+Tab", "Enter")
    expect(message).to_be_focused()
    assert contents(requested_by(lambda: press("q", "Tab", "Tab", "Enter"), server)) == ["q"]
    expect(message).to_be_focused()
    press("Escape")
    expect(button(page, "Retry")).to_be_visible()
    requested_by(lambda: press("Shift+Tab", "Shift+Tab", "Enter"), server)
    expect(message).to_be_focused()


def test_markdown_needs_the_key_has_a_size_limit_and_holds_up_no_prompt(llama, monkeypatch):
    started = threading.Event()
    released = threading.Event()

    def render_slowly(text):
        started.set()
        assert released.wait(30)
        return render_blocks(text)

    monkeypatch.setattr("snugfit.server.chat_page.render_blocks", render_slowly)
    with in_thread(llama, {"api_keys": ["none"]}) as api, ThreadPoolExecutor() as pool:

        def post(text):
            headers = {"authorization": "Bearer none"}
            return requests.post(f"{api.url}/markdown", json={"text": text}, headers=headers, timeout=60)

        assert api.post("/markdown", text="a").status_code == 401
        assert str(MAX_CHARACTERS) in post("a" * (MAX_CHARACTERS + 1)).json()["error"]["message"]
        assert post("\ud800").status_code == 400
        rendering = pool.submit(post, "*a*")
        assert started.wait(30)
        assert api.complete("Hi", max_tokens=1).choices and not rendering.done()
        released.set()
        assert rendering.result().json() == {"blocks": [{"line": 0, "html": "<p><em>a</em></p>\n"}]}
