"""Reasoning, calls and structured answers from end to end, on models that say a given text."""

import json
import re
import subprocess
import sys

import openai
import pytest

import snugfit
from tests.helpers.serving import Api, in_thread
from tests.helpers.templates import scripted_model, source_of, tool

TIDES = tool("tides", port="string", days="integer")
QUESTION = [{"role": "user", "content": "When is high water?"}]
SURE = {"type": "object", "properties": {"sure": {"const": True}}, "required": ["sure"], "additionalProperties": False}
QWEN_CALL = [
    "<tool_call>",
    "\n<function=tides>\n<parameter=port>\n",
    "Bre",
    "st",
    "\n</parameter>\n<parameter=days>\n3",
]
QWEN_CALL += ["\n</parameter>\n</function>\n", "</tool_call>"]
QWEN = ["Try ", "the ", "table.", "</think>", "\n\n", *QWEN_CALL]
HARMONY = ["<|channel|>analysis<|message|>", "Try ", "the ", "table.", "<|end|>", "<|start|>"]
HARMONY += [
    "assistant<|channel|>",
    "commentary to=functions.tides ",
    "<|constrain|>",
    "json",
    "<|message|>",
    '{"port":"Bre',
]
HARMONY += ['st","days":3}']
SCRIPTS = {
    "qwen3_5_think": (QWEN, []),
    "gptoss": (HARMONY, ["<|end|>", "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"]),
}


@pytest.fixture(scope="module", params=SCRIPTS)
def folder(request, tmp_path_factory):
    says, special = SCRIPTS[request.param]
    return scripted_model(tmp_path_factory.mktemp("agent"), source_of(request.param), says, special)


@pytest.fixture(scope="module")
def api(folder):
    with in_thread(folder, {"api_keys": ["one", "two"]}, dtype="float32") as api:
        yield Api(api.url, key="one")


def test_reasoning_and_a_typed_call_come_apart_whole_and_streamed(api):
    whole = api.chat(QUESTION, tools=[TIDES])
    with api.client.chat.completions.stream(model="m", messages=QUESTION, tools=[TIDES], temperature=0) as stream:
        pieces = [event.arguments_delta for event in stream if event.type == "tool_calls.function.arguments.delta"]
        streamed = stream.get_final_completion()
    for choice in (whole.choices[0], streamed.choices[0]):
        (call,) = choice.message.tool_calls
        assert (call.function.name, json.loads(call.function.arguments)) == ("tides", {"port": "Brest", "days": 3})
        assert choice.message.reasoning == choice.message.reasoning_content == "Try the table."
        assert (choice.finish_reason, choice.message.content or None) == ("tool_calls", None)
    assert any(piece.endswith("Bre") for piece in pieces)
    assert whole.usage.completion_tokens_details.reasoning_tokens == 4


def test_a_schema_binds_neither_reasoning_nor_calls(api):
    shape = {"type": "json_schema", "json_schema": {"name": "answer", "schema": SURE}}
    message = api.chat(QUESTION, response_format=shape).choices[0].message
    assert (message.reasoning, json.loads(message.content)) == ("Try the table.", {"sure": True})
    message = api.chat(QUESTION, response_format=shape, tools=[TIDES]).choices[0].message
    assert [call.function.name for call in message.tool_calls] == ["tides"]


def test_a_forced_call_follows_the_reasoning(api):
    choice = api.chat(QUESTION, tools=[tool("now", zone={"enum": ["UTC"]})], tool_choice="required", max_tokens=99)
    message = choice.choices[0].message
    assert (message.reasoning, message.tool_calls[0].function.name) == ("Try the table.", "now")


@pytest.mark.parametrize(
    ("options", "reasoning"), [({"thinking_token_budget": 2}, "Try the"), ({"reasoning_effort": "none"}, None)]
)
def test_a_budget_ends_the_thought_and_the_answer_follows(api, options, reasoning):
    options = options | {"structured_outputs": {"choice": ["Soon.", "Later."]}}
    message = api.chat(QUESTION, extra_body=options).choices[0].message
    assert getattr(message, "reasoning", None) == reasoning
    assert message.content in ("Soon.", "Later.")


@pytest.mark.parametrize(
    ("structure", "pattern"),
    [
        ({"regex": r"\d{2}:\d{2}"}, r"\d\d:\d\d"),
        ({"grammar": 'root ::= "at " ("six" | "ten")'}, "at (six|ten)"),
        ({"json": json.dumps(SURE)}, '{"sure": true}'),
    ],
)
def test_structured_outputs(api, structure, pattern):
    answer = api.chat(QUESTION, temperature=1, seed=0, extra_body={"structured_outputs": structure})
    assert re.fullmatch(pattern, answer.choices[0].message.content)


@pytest.mark.parametrize(
    "structure", [{"regex": "("}, {"grammar": "root ::= x"}, {"regex": "a", "choice": ["a"]}, {"x": 1}]
)
def test_a_bad_structure_is_refused(api, structure):
    with pytest.raises(openai.BadRequestError):
        api.chat(QUESTION, extra_body={"structured_outputs": structure})


def test_clients_with_different_keys_share_no_prefix(api):
    def cached(key):
        answer = Api(api.url, key).chat("A secret. " * 30, max_tokens=1)
        return answer.usage.prompt_tokens_details.cached_tokens

    cached("one")
    assert cached("one") > 300
    assert cached("two") == 0


def test_the_python_api_takes_tools_and_schemas(folder):
    with snugfit.load(folder) as model:
        thoughts = []
        answer = model.chat(QUESTION, tools=[TIDES], stop="the", on_reasoning=thoughts.append)
        assert (answer, answer.finish_reason, thoughts) == ("", "tool_calls", ["Try", " the", " table."])
        assert json.loads(answer.message["tool_calls"][0]["function"]["arguments"]) == {"port": "Brest", "days": 3}
        assert "".join(model.stream(QUESTION, schema=SURE, stop=": ")) == '{"sure"'


def test_a_final_message_is_continued(tmp_path):
    with in_thread(scripted_model(tmp_path, source_of("qwen2_5"), [" six."])) as api:
        messages = [*QUESTION, {"role": "assistant", "content": "At"}]
        options = {"continue_final_message": True, "add_generation_prompt": False}
        assert api.chat(messages, extra_body=options).choices[0].message.content == " six."
        tokens = api.post("/tokenize", messages=messages, **options).json()["tokens"]
        assert api.post("/detokenize", tokens=tokens).json()["prompt"].endswith("assistant\nAt")


def test_one_call_is_made_if_parallel_calls_are_off(tmp_path):
    says = [f'<tool_call>{{"name": "tides", "arguments": {{"days": {days}}}}}</tool_call>' for days in (1, 2)]
    with in_thread(scripted_model(tmp_path, source_of("qwen2_5"), says)) as api:
        answers = [api.chat(QUESTION, tools=[TIDES], parallel_tool_calls=allowed) for allowed in (True, False)]
    assert [len(answer.choices[0].message.tool_calls) for answer in answers] == [2, 1]


def test_a_response_template_reads_a_form_that_the_chat_template_does_not_show(tmp_path):
    call = {"open_pattern": r"@(?P<name>\w+) ", "close": "@@", "content": "json", "repeats": True}
    call["transform"] = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
    fields = {"thinking": {"open": "<hm>", "close": "</hm>"}, "tool_calls": call, "content": {"content": "text"}}
    response_template = {"start_anchor": "<|assistant|>", "fields": fields}
    says = ["<hm>", "Try it.", "</hm>", "Wait.", "@tides ", '{"days": "3"}', "@@"]
    scripted_model(tmp_path, source_of("phi3"), says, special=["<hm>"], response_template=response_template)
    with snugfit.load(tmp_path) as model:
        answer = model.chat(QUESTION, tools=[TIDES])
    assert (answer.reasoning, answer.text) == ("Try it.", "Wait.")
    assert [call["function"] for call in answer.tool_calls] == [{"name": "tides", "arguments": '{"days": 3}'}]


@pytest.mark.slow
def test_run_prints_calls_and_keeps_reasoning_out_of_its_output(tmp_path):
    model = scripted_model(tmp_path / "model", source_of("qwen3_5_think"), QWEN)
    (tmp_path / "tools.json").write_text(json.dumps([TIDES]), encoding="utf-16")
    command = [sys.executable, "-m", "snugfit", "run", model, "When?", "--tools", tmp_path / "tools.json"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert json.loads(done.stdout) == {"name": "tides", "arguments": '{"port": "Brest", "days": 3}'}
    assert "Try the table." in done.stderr
