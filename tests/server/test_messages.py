"""Anthropic's Messages API, judged by its client's types and by the prompts of /v1/chat/completions."""

import base64
import json
import time

import anthropic
import pytest
import requests
from PIL import Image
from pydantic import TypeAdapter

from snugfit.server import blocks
from snugfit.server.errors import APIError
from tests.helpers.serving import encoded, in_thread, showing
from tests.helpers.templates import tool
from tests.helpers.vision import original_llava

TIDES = tool("tides", input="string")
TOOL = {"name": "tides", "description": "A tool.", "input_schema": TIDES["function"]["parameters"]}
SEARCH = {"type": "web_search_20250305", "name": "web_search"}
QUESTION = {"role": "user", "content": "When is high water?"}
CALL = {"type": "tool_use", "id": "a", "name": "tides", "input": {"input": "Brest"}}
CHAT_CALL = {"id": "a", "function": {"name": "tides", "arguments": '{"input": "Brest"}'}}


def create(api, *messages, **options):
    options = {"model": "m", "max_tokens": 99, "messages": messages or [QUESTION]} | options
    return api.anthropic.messages.create(**options)


def text(words):
    return {"type": "text", "text": words, "cache_control": {"type": "ephemeral"}}


def after_call(*blocks):
    return [QUESTION, {"role": "assistant", "content": [CALL]}, {"role": "user", "content": list(blocks)}]


def test_an_agents_request_has_the_prompt_of_the_same_chat(tides_api, monkeypatch, caplog):
    prompts = []
    make_prompt = tides_api.service.processor.text
    monkeypatch.setattr(
        tides_api.service.processor, "text", lambda *given: prompts.append(given) or make_prompt(*given)
    )
    failure = {"type": "tool_result", "tool_use_id": "a", "content": [text("No port.")], "is_error": True}
    create(
        tides_api,
        QUESTION,
        {
            "role": "assistant",
            "content": [{"type": "thinking", "thinking": "Hm.", "signature": "x"}, text("So."), CALL],
        },
        {"role": "user", "content": [failure]},
        system=[text("x-anthropic-billing-header: cc_version=2.1; cch=eb6c6;"), text("Be"), text("brief.")],
        tools=[TOOL, SEARCH],
        metadata={"user_id": "someone"},
        thinking={"type": "adaptive"},
    )
    chat = [
        {"role": "system", "content": "Be\nbrief."},
        QUESTION,
        {"role": "assistant", "reasoning": "Hm.", "content": "So.", "tool_calls": [CHAT_CALL]},
        {"role": "tool", "tool_call_id": "a", "content": "Error:\nNo port."},
    ]
    tides_api.chat(chat, tools=[TIDES])
    assert prompts[0] == prompts[1]
    assert "web_search_20250305" in caplog.text


def test_usage_leaves_out_cached_tokens_and_adds_up_to_the_count(tides_api):
    options = {"system": "Count this. " * 20, "tools": [TOOL]}
    count = tides_api.anthropic.messages.count_tokens(model="m", messages=[QUESTION], **options).input_tokens
    create(tides_api, **options)
    usage = anthropic.types.Message.model_validate(create(tides_api, **options).to_dict()).usage
    assert usage.cache_read_input_tokens > usage.input_tokens
    assert usage.cache_read_input_tokens + usage.input_tokens == count


@pytest.mark.parametrize(
    ("thinking", "thoughts"), [({"type": "enabled", "budget_tokens": 2}, ["Try the"]), ({"type": "disabled"}, [])]
)
def test_thinking_is_bounded_and_the_answer_has_its_format(tides_api, thinking, thoughts):
    output_config = {"format": {"type": "json_schema", "schema": {"const": [1]}}}
    *reasoning, answer = create(tides_api, thinking=thinking, output_config=output_config).content
    assert [block.thinking for block in reasoning] == thoughts
    assert json.loads(answer.text) == [1]


@pytest.mark.parametrize(
    ("choice", "names"),
    [({"type": "any"}, ["now"]), ({"type": "tool", "name": "now"}, ["now"]), ({"type": "none"}, [])],
)
def test_tool_choice(tides_api, choice, names):
    now = {"name": "now", "input_schema": {"type": "object", "additionalProperties": False}}
    tools = [now] if choice["type"] == "any" else [TOOL, now]
    content = create(tides_api, tools=tools, tool_choice=choice).content
    assert [block.name for block in content if block.type == "tool_use"] == names


def test_a_last_assistant_turn_is_continued_up_to_a_stop_sequence(tides_api):
    message = create(tides_api, QUESTION, {"role": "assistant", "content": "At noon"}, stop_sequences=["day"])
    assert [block.text for block in message.content] == [" to"]
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", "day")


def test_a_call_that_is_cut_short_cannot_be_run(tides_api):
    message = create(tides_api, tools=[TOOL], max_tokens=8)
    assert [block.type for block in message.content] == ["thinking", "text"]
    assert (message.content[1].text[-3:], message.stop_reason) == ("Bre", "max_tokens")


def test_a_slow_stream_has_pings_and_events_of_the_clients_types(tides_api, monkeypatch):
    step = tides_api.service.engine.step
    monkeypatch.setattr(blocks, "_PING_SECONDS", 0.005)
    monkeypatch.setattr(tides_api.service.engine, "step", lambda: time.sleep(0.03) or step())
    lines = tides_api.post("/v1/messages", messages=[QUESTION], tools=[TOOL], stream=True).text.splitlines()
    events = [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: ")]
    assert [event["type"] for event in (*events[:2], events[-1])] == ["message_start", "ping", "message_stop"]
    typed = TypeAdapter(list[anthropic.types.RawMessageStreamEvent])
    typed.validate_python([event for event in events if event["type"] != "ping"])


def test_an_error_in_a_stream_is_raised(tides_api, monkeypatch):
    step = tides_api.service.engine.step
    monkeypatch.setattr(tides_api.service.engine, "step", lambda: time.sleep(0.1) or step())
    events = create(tides_api, stream=True)
    tides_api.service.engine_loop.abort_all(APIError(503, "Stopping."))
    with pytest.raises(anthropic.APIStatusError, match="Stopping"):
        list(events)


@pytest.mark.parametrize(
    ("fields", "status", "words"),
    [
        ({"system": "x" * 5000}, 400, "prompt is too long"),
        ({"temperature": -1}, 400, "temperature"),
        ({"tools": [TOOL | {"name": "two words"}]}, 400, "tools.0"),
        ({"tools": [SEARCH]}, 400, "no tool of type web_search"),
        ({"tools": [TOOL, SEARCH], "tool_choice": {"type": "tool", "name": "web_search"}}, 400, "not among the tools"),
        ({"messages": [{"role": "user", "content": []}]}, 400, "messages"),
        ({"messages": [{"role": "user", "content": [{"type": "video"}]}]}, 400, "video"),
        ({"model": "claude"}, 404, "not served here"),
    ],
)
def test_errors_have_anthropics_shape(tides_api, fields, status, words):
    response = tides_api.post("/v1/messages", **{"messages": [QUESTION]} | fields)
    assert response.status_code == status
    assert words in anthropic.types.ErrorResponse.model_validate(response.json()).error.message


def test_so_have_those_of_the_guards(tides_api):
    response = requests.post(f"{tides_api.url}/v1/messages", headers={"origin": "https://other.example"}, timeout=60)
    assert anthropic.types.ErrorResponse.model_validate(response.json()).error.type == "permission_error"


def test_the_client_lists_the_models(tides_api):
    (model,) = tides_api.anthropic.models.list()
    assert anthropic.types.ModelInfo.model_validate(model.to_dict()).max_input_tokens == 4096


def test_a_results_image_reaches_the_model_on_both_apis(tmp_path):
    png = encoded(Image.new("RGB", (9, 9), "red"))
    image = {"type": "image", "source": {"type": "base64", "data": base64.b64encode(png).decode()}}
    part, _ = showing(png)
    chat = [
        QUESTION,
        {"role": "assistant", "tool_calls": [CHAT_CALL]},
        {"role": "tool", "tool_call_id": "a", "content": "A chart."},
        {"role": "user", "content": [part]},
    ]
    output = [
        {"type": "input_text", "text": "A chart."},
        {"type": "input_image", "image_url": part["image_url"]["url"]},
    ]
    items = [
        QUESTION,
        {"type": "function_call", "call_id": "a", **CHAT_CALL["function"]},
        {"type": "function_call_output", "call_id": "a", "output": output},
    ]
    with in_thread(original_llava(tmp_path)) as api:
        count = api.post("/tokenize", messages=chat).json()["count"]
        assert count > api.post("/tokenize", messages=chat[:-1]).json()["count"]
        turns = after_call({"type": "tool_result", "tool_use_id": "a", "content": [text("A chart."), image]})
        assert create(api, *turns, max_tokens=1).usage.input_tokens == count
        assert api.client.responses.create(model="m", input=items, max_output_tokens=1).usage.input_tokens == count
