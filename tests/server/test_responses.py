"""OpenAI's Responses API, judged by its client's types and by the prompts of /v1/chat/completions."""

import time
from typing import Literal

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from snugfit.server import blocks
from tests.helpers.templates import tool

TIDES = tool("tides", input="string")
FUNCTION = {"type": "function", **TIDES["function"]}
CUSTOM = {"type": "custom", "name": "tides", "format": {"type": "grammar", "syntax": "regex", "definition": r"\w+"}}
QUESTION = {"role": "user", "content": "When is high water?"}
CALL = {"type": "function_call", "call_id": "a", "name": "tides", "arguments": '{"input": "Brest"}'}
RESULT = {"type": "function_call_output", "call_id": "a", "output": "12:00"}


def create(api, *items, **options):
    return api.client.responses.create(model="m", input=items or [QUESTION], **options)


def test_an_agents_request_has_the_prompt_of_the_same_chat(tides_api, caplog):
    first = create(tides_api, tools=[FUNCTION], include=["reasoning.encrypted_content"])
    response = create(
        tides_api,
        {"role": "developer", "content": [{"type": "input_text", "text": "Use UTC."}]},
        QUESTION,
        {"type": "reasoning", "summary": [], "encrypted_content": first.output[0].encrypted_content},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "So."}]},
        CALL,
        CALL | {"call_id": "b"},
        RESULT,
        RESULT | {"call_id": "b"},
        instructions="Be brief.",
        tools=[FUNCTION, {"type": "web_search"}],
    )
    calls = [{"id": key, "function": {"name": "tides", "arguments": CALL["arguments"]}} for key in "ab"]
    chat = [
        {"role": "system", "content": "Be brief.\n\nUse UTC."},
        QUESTION,
        {"role": "assistant", "reasoning": "Try the table.", "content": "So.", "tool_calls": calls},
        *({"role": "tool", "tool_call_id": key, "content": "12:00"} for key in "ab"),
    ]
    usage = tides_api.chat(chat, tools=[TIDES]).usage
    assert usage.prompt_tokens == response.usage.input_tokens
    assert usage.prompt_tokens_details.cached_tokens > 0.95 * usage.prompt_tokens
    assert [listed.type for listed in Response.model_validate(response.to_dict()).tools] == ["function"]
    assert "'web_search'" in caplog.text


@pytest.mark.parametrize(
    ("items", "listed", "name", "expected"),
    [
        ([QUESTION], FUNCTION, "function_call_arguments", CALL["arguments"]),
        ([QUESTION], CUSTOM, "custom_tool_call_input", "Brest"),
        ([QUESTION, CALL, RESULT], FUNCTION, "output_text", "At noon today."),
    ],
)
def test_events_are_numbered_and_of_the_clients_types(tides_api, items, listed, name, expected):
    sent = [event.to_dict() for event in create(tides_api, *items, tools=[listed], stream=True)]
    events = TypeAdapter(list[ResponseStreamEvent]).validate_python(sent)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert "".join(event.delta for event in events if event.type == f"response.{name}.delta") == expected
    assert [event.item for event in events if event.type == "response.output_item.done"] == events[-1].response.output


def test_the_stream_helper_takes_pings(tides_api, monkeypatch):
    step = tides_api.service.engine.step
    monkeypatch.setattr(blocks, "_PING_SECONDS", 0.005)
    monkeypatch.setattr(tides_api.service.engine, "step", lambda: time.sleep(0.03) or step())
    with tides_api.client.responses.stream(model="m", input=[QUESTION, CALL, RESULT], tools=[FUNCTION]) as stream:
        assert [event.type for event in stream].count("response.in_progress") > 2
        assert stream.get_final_response().output_text == "At noon today."


def test_a_custom_tools_call_can_be_sent_back(tides_api):
    output = create(tides_api, tools=[CUSTOM]).output
    result = {"type": "custom_tool_call_output", "call_id": output[-1].call_id, "output": "12:00"}
    assert create(tides_api, QUESTION, *output, result, tools=[CUSTOM]).output_text == "At noon today."


def test_a_call_names_its_namespace(tides_api):
    now = {"type": "function", "name": "now"}
    tools = [now, {"type": "namespace", "name": "clock", "description": "Clocks.", "tools": [now]}]
    choice = {"type": "function", "name": "now", "namespace": "clock"}
    call = create(tides_api, tools=tools, tool_choice=choice, max_output_tokens=99).output[-1]
    assert (call.namespace, call.name) == ("clock", "now")


def test_a_format_is_parsed_and_no_effort_is_no_reasoning(tides_api):
    class Answer(BaseModel):
        sure: Literal[True]

    response = tides_api.client.responses.parse(model="m", input="Hi", text_format=Answer, reasoning={"effort": "none"})
    assert ([item.type for item in response.output], response.output_parsed) == (["message"], Answer(sure=True))


def test_an_answer_that_is_cut_short_is_incomplete(tides_api):
    *_, last = create(tides_api, tools=[FUNCTION], max_output_tokens=8, stream=True)
    assert (last.type, last.response.incomplete_details.reason) == ("response.incomplete", "max_output_tokens")
    assert [item.status for item in last.response.output] == ["completed", "incomplete"]


def test_a_full_context_is_a_status_or_else_an_event(tides_api):
    with pytest.raises(openai.BadRequestError) as refused:
        create(tides_api, instructions="x" * 5000)
    assert refused.value.code == "context_length_exceeded"
    events = []
    with pytest.raises(openai.APIError, match="the context holds"):
        events.extend(create(tides_api, instructions="x" * 5000, stream=True))
    assert (events[-1].type, events[-1].response.error.code) == ("response.failed", "context_length_exceeded")


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"previous_response_id": "resp_1"}, "stores nothing"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "stores nothing"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "input_file"),
        ({"input": []}, "at least 1"),
        ({"input": [7]}, "input.0"),
        ({"top_p": 2}, "top_p"),
        ({"top_logprobs": 2}, "Log-probabilities"),
        ({"tools": [FUNCTION | {"name": "two words"}]}, "tools.0"),
        ({"tools": [FUNCTION, CUSTOM]}, "Two tools"),
        ({"tool_choice": {"type": "web_search"}}, "does not have"),
    ],
)
def test_a_refusal_names_its_cause(tides_api, fields, words):
    response = tides_api.post("/v1/responses", **{"input": "Hi"} | fields)
    assert response.status_code == 400
    assert words in response.json()["error"]["message"]
