"""The official clients call a tool, send its result and get an answer, on each of the three APIs."""

import asyncio
import json

import agents
import openai
import pytest

from tests.helpers.templates import tool

TIDES = tool("tides", input="string")
FUNCTION = TIDES["function"]
QUESTION = {"role": "user", "content": "When is high water?"}

pytestmark = pytest.mark.parametrize("stream", [False, True])


def test_chat_completions(tides_api, stream):
    completions = tides_api.client.chat.completions

    def ask(*messages):
        if not stream:
            return completions.create(model="m", messages=messages, tools=[TIDES]).choices[0]
        with completions.stream(model="m", messages=messages, tools=[TIDES]) as events:
            return events.get_final_completion().choices[0]

    first = ask(QUESTION).message
    (call,) = first.tool_calls
    assert json.loads(call.function.arguments) == {"input": "Brest"}
    last = ask(QUESTION, first, {"role": "tool", "tool_call_id": call.id, "content": "12:00"})
    assert (last.message.content, last.finish_reason) == ("At noon today.", "stop")


def test_responses(tides_api, stream):
    responses = tides_api.client.responses
    options = {"model": "m", "tools": [{"type": "function", **FUNCTION}], "store": False}

    def ask(*items):
        if not stream:
            return responses.create(input=items, **options)
        with responses.stream(input=items, **options) as events:
            return events.get_final_response()

    first = ask(QUESTION)
    thought, call = first.output
    assert thought.content[0].text == "Try the table."
    assert (call.name, json.loads(call.arguments)) == ("tides", {"input": "Brest"})
    last = ask(QUESTION, thought, call, {"type": "function_call_output", "call_id": call.call_id, "output": "12:00"})
    assert (last.output_text, last.status) == ("At noon today.", "completed")
    assert last.usage.input_tokens_details.cached_tokens > 0.9 * first.usage.input_tokens


def test_messages(tides_api, stream):
    messages = tides_api.anthropic.beta.messages  # which adds ?beta=true
    options = {"model": "m", "max_tokens": 99, "tools": [{"name": "tides", "input_schema": FUNCTION["parameters"]}]}

    def ask(*turns):
        if not stream:
            return messages.create(messages=turns, **options)
        with messages.stream(messages=turns, **options) as events:
            return events.get_final_message()

    first = ask(QUESTION)
    thought, call = first.content
    assert (thought.thinking, bool(thought.signature)) == ("Try the table.", True)
    assert (call.name, call.input, first.stop_reason) == ("tides", {"input": "Brest"}, "tool_use")
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "12:00"}
    last = ask(QUESTION, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]})
    assert (last.content[-1].text, last.stop_reason) == ("At noon today.", "end_turn")


@pytest.mark.parametrize("model_class", [agents.OpenAIResponsesModel, agents.OpenAIChatCompletionsModel])
def test_the_agents_sdk(tides_api, stream, model_class):
    agents.set_tracing_disabled(True)
    ports = []

    @agents.function_tool
    def tides(input: str) -> str:
        ports.append(input)
        return "12:00"

    async def run():
        async with openai.AsyncOpenAI(base_url=f"{tides_api.url}/v1", api_key="none") as client:
            agent = agents.Agent("pilot", instructions="Be brief.", tools=[tides], model=model_class("m", client))
            if not stream:
                return await agents.Runner.run(agent, QUESTION["content"])
            result = agents.Runner.run_streamed(agent, QUESTION["content"])
            async for _ in result.stream_events():
                pass
            return result

    assert asyncio.run(run()).final_output == "At noon today."
    assert ports == ["Brest"]
