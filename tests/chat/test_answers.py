"""The round trip: what a published template writes for a turn is read back as that turn, however it is cut."""

import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from snugfit.chat import probes
from snugfit.chat.answer_parser import AnswerParser, AnswerPatterns, AnswerStart
from snugfit.chat.parts import merged, text_of, tool_calls_of
from tests.helpers.templates import NAMES, source_of, stock_render, template_of, tool

TOOLS = [
    tool("fs.write", text="string", zip="string", days="integer", x="number", ok="boolean", at="object", to="array"),
    tool("fs"),
]
ARGUMENTS = {
    "text": '  "it\'s" </parameter> </arg_value>, </tool_call> <tool_call>fs</tool_call> </think>\n\\n é🙂 })\n',
    "zip": "75001",
    "days": 3,
    "x": -1.5,
    "ok": True,
    "at": {"a": [False, None], "b c": "d"},
    "to": [1, "x"],
}
LOSSY = ("lfm2_2_5", "lfm2_2_5_v2", "lfm2_2_5_vl_v2")  # they escape nothing in a quoted string
MAIN = ["qwen3", "qwen3_5_think", "qwen3_coder", "gemma4", "gptoss", "llama3_1", "mistral_nemo", "mistral_medium_3_5"]
MAIN += ["deepseekv3_v5", "deepseekv4_1_flash", "glm4moe", "glm4_7", "olmo3_instruct"]
HERMES_CALL = '{"name": "fs.write", "arguments": {"days": 3}}'


def read(name, text, is_reasoning=False, rng=None, **options):
    patterns = AnswerPatterns(template_of(source_of(name)).answer_format, TOOLS)
    parser = AnswerParser(patterns, AnswerStart(is_reasoning), **options)
    parts = []
    while text:
        size = rng.randint(1, 4) if rng else len(text)
        parts += parser.add(text[:size], is_last=False)
        text = text[size:]
    return merged(parts + parser.add("", is_last=True))


def calls_in(parts):
    return [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in tool_calls_of(parts)]


def written(name, calls, thought):
    """What the model writes for that turn: the template's text, from the end of the prompt to the end of the turn."""
    source = source_of(name)
    turn = template_of(source).support.calls.probe_turn(*(arguments for _, arguments in calls))
    for call, (tool_name, _) in zip(turn["tool_calls"], calls, strict=True):
        call["function"]["name"] = tool_name
    turn |= dict.fromkeys(probes.REASONING_FIELDS, thought)
    options = {"tools": TOOLS, "enable_thinking": True, "thinking": True}
    prompt = stock_render(source, [probes.QUESTION], True, **options).rpartition(probes.QUESTION_TEXT)[2]
    text = stock_render(source, [probes.QUESTION, turn], **options).rpartition(probes.QUESTION_TEXT)[2]
    end_of_turn = stock_render(source, [probes.QUESTION, probes.ANSWER], **options).partition(probes.ANSWER_TEXT)[2]
    if not text.startswith(prompt):  # the prompt opens a thought that the template leaves out of earlier turns
        prompt = prompt.rpartition("<think>")[0]
        text = text.replace(f"{prompt}</think>", prompt)
    return text.removeprefix(prompt).removesuffix(end_of_turn), prompt.rstrip().endswith("<think>")


@pytest.mark.parametrize("name", NAMES)
def test_a_turn_is_read_back_from_every_template_that_writes_calls(name):
    template = template_of(source_of(name))
    if not template.support.calls:
        assert name not in MAIN
        return
    arguments = ARGUMENTS | {"text": "it's"} if name in LOSSY else ARGUMENTS
    calls = [("fs.write", arguments), ("fs", {})][: 2 if template.support.calls.takes_parallel_calls else 1]
    thought = f"Perhaps <tool_call>{HERMES_CALL}</tool_call>, or [TOOL_CALLS]fs[ARGS]{{}}. No."
    text, is_reasoning = written(name, calls, thought)
    parts = read(name, text, is_reasoning)
    assert calls_in(parts) == calls
    assert text_of(parts, "reasoning") == (thought if thought in text else "")
    assert text_of(parts, "content") == ""
    assert read(name, text, is_reasoning, random.Random(0)) == parts


STRINGS = st.text(st.sampled_from("ab \n\"'\\<>/{}[](),:=é🙂"), max_size=12)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | STRINGS,
    lambda values: st.lists(values, max_size=3) | st.dictionaries(st.sampled_from("kmn"), values),
    max_leaves=6,
)


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.sampled_from(MAIN), STRINGS, st.lists(VALUES, max_size=3), st.randoms(use_true_random=True))
def test_any_arguments_survive_the_round_trip(name, text, items, rng):
    calls = [("fs.write", {"text": text, "to": items})]
    assert calls_in(read(name, *written(name, calls, "Hm."), rng)) == calls


MARKUP = ["<tool_call>", "</tool_call>", "<function=fs>", "</function>", "<parameter=x>", "</parameter>", "<think>"]
MARKUP += ["</think>", '{"name": "fs"', ', "arguments": {', "}", "[", '"', "\\", "\n", " ", "a", "<", "fs", "<|end|>"]
MARKUP += ["<|channel|>", "<|message|>", "to=functions.fs", "[TOOL_CALLS]", "[ARGS]", "<|tool_call>call:fs{", ":"]


@settings(max_examples=300, deadline=None, derandomize=True)
@given(st.sampled_from(MAIN), st.lists(st.sampled_from(MARKUP), max_size=14), st.randoms(use_true_random=True))
def test_any_text_reads_the_same_streamed_and_whole(name, markup, rng):
    text = "".join(markup)
    assert read(name, text, rng=rng) == read(name, text)


@pytest.mark.parametrize("name", MAIN)
def test_a_long_string_is_streamed_before_it_ends(name):
    text, is_reasoning = written(name, [("fs.write", {"text": "first part, then the rest"})], "Hm.")
    parser = AnswerParser(AnswerPatterns(template_of(source_of(name)).answer_format, TOOLS), AnswerStart(is_reasoning))
    assert text_of(parser.add(text.partition(",  ")[0].partition(", then")[0], False), "arguments").endswith("part")


@pytest.mark.parametrize(
    ("name", "text", "content", "num_calls"),
    [
        (
            "qwen2_5",
            f"I see. <tool_call>\n{HERMES_CALL}\n</tool_call>\n<tool_call>{HERMES_CALL}</tool_call>",
            "I see.",
            2,
        ),
        ("qwen2_5", f"<tool_call>{HERMES_CALL}</tool_call> And <tool_call>{{", "And <tool_call>{", 1),
        ("qwen2_5", '<tool_call>{"arguments": {"days": "3"}, "name": "fs.write"}</tool_call>', "", 1),
        ("qwen2_5", '<tool_call>{"name": "fs.write", "arguments": "{\\"days\\": 3}"}</tool_call>', "", 1),
        ("qwen2_5", '<tool_call>{"name": "rm", "arguments": {}}</tool_call>', None, 0),
        ("qwen3_coder", "<function=fs.write>\n<parameter=days>\n3\n</parameter>\n</function>\n</tool_call>", "", 1),
        ("qwen3_coder", "Write <function=fs> to call it.", None, 0),
        ("mistral_nemo", f"[TOOL_CALLS] [{HERMES_CALL}, {HERMES_CALL}]", "", 2),
        ("llama3_1", '<|python_tag|>{"type": "function", "name": "fs.write", "parameters": {"days": "3"}}', "", 1),
        ("llama3_1", '{"name": "fs", "size": 3}', None, 0),
        ("llama3_1", f"It is written {HERMES_CALL}", None, 0),
        ("phi4_mini", f"<|tool_call|>[{HERMES_CALL}]<|/tool_call|>", "", 1),
        ("phi4_mini", f"functools[{HERMES_CALL}]", "", 1),
        ("phi4_mini", " import functools\n[1] is a <tool \n", None, 0),
        ("qwen3", "[]", None, 0),
        ("qwen3", "The tag <think> opens a thought.", None, 0),
        ("qwen3", "<think>\n\n</think>\n\nYes.", "Yes.", 0),
        ("gptoss", "<|channel|>final<|message|>Yes.", "Yes.", 0),
        (
            "gptoss",
            "<|channel|>commentary<|message|>One moment.<|end|><|start|>assistant"
            '<|channel|>commentary to=functions.fs.write <|constrain|>json<|message|>{"days":3}',
            "One moment.",
            1,
        ),
    ],
)
def test_what_models_write_beside_their_templates_form(name, text, content, num_calls):
    parts = read(name, text, rng=random.Random(0))
    assert text_of(parts, "content") == (text if content is None else content)
    assert calls_in(parts) == [("fs.write", {"days": 3})] * num_calls


@pytest.mark.parametrize("name", MAIN)
def test_a_call_that_is_cut_short_cannot_be_run(name):
    text, is_reasoning = written(name, [("fs.write", {"text": "rm -r /tmp/x", "zip": "Z"})], "Hm.")
    for end in range(text.index("rm -r"), text.rindex("Z") + 1):
        with pytest.raises(json.JSONDecodeError):
            calls_in(read(name, text[:end], is_reasoning))


def test_markup_in_a_structured_answer_is_one_of_its_strings():
    text = '{"example": "<tool_call><function=fs></function></tool_call>"}'
    assert read("qwen3_coder", text, is_structured=True) == [("content", text)]


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "null", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "12", "12"),
        ({"$ref": "#/properties/other"}, "12", "12"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"type": "integer"}, "many", "many"),
        ({"type": "number"}, "NaN", "NaN"),
        ({}, "[1]", [1]),
    ],
)
def test_a_value_takes_its_schemas_type(schema, text, value):
    answer_format = template_of(source_of("glm4_7")).answer_format
    parser = AnswerParser(AnswerPatterns(answer_format, [tool("f", x=schema, other="string")]), AnswerStart())
    parts = parser.add(f"<tool_call>f<arg_key>x</arg_key><arg_value>{text}</arg_value></tool_call>", is_last=True)
    assert calls_in(parts) == [("f", {"x": value})]
