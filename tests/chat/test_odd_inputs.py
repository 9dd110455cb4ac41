"""Templates, tokenizers, chats and answers of less common kinds."""

import json

import pytest
import regex
import transformers
from pydantic import ValidationError

import snugfit
from snugfit.chat.answer_parser import AnswerParser, AnswerPatterns, AnswerStart
from snugfit.chat.parts import text_of
from snugfit.chat.values import argument_types
from snugfit.cli.run import _read_json
from snugfit.engine.chat import Chat
from snugfit.model.control_tokens import Escaper, remove_breaks_in
from snugfit.server.chat_body import MAX_MESSAGES, ChatBody
from snugfit.utils.errors import InputError
from tests.chat.test_answers import calls_in, read
from tests.chat.test_prompts import QUESTION, TOOLS, call, prompt_of, result
from tests.helpers.templates import scripted_model, source_of, template_of, tool

# Like Kimi's, it writes a call's id and not its name. Like Nemotron's, it cuts a switch from the text.
TEMPLATE = """{{ tools | tojson if tools }}{% for turn in messages -%}
<|turn|>{{ turn.role }} {{ turn.tool_call_id }}:{{ (turn.content or "").replace("/no_think", "") }}
{%- for call in turn.tool_calls %}<|call|>{{ call.id }}<|with|>{{ call.function.arguments | tojson }}<|/call|>
{%- endfor %}<|stop|>{% endfor %}{{ "<|turn|>assistant :" if add_generation_prompt }}"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    says = [f'<|call|>functions.tides:{number}<|with|>{{"port": "{number}"}}<|/call|>' for number in (9, 10, 11)]
    return scripted_model(tmp_path_factory.mktemp("odd"), TEMPLATE, says, special=["<|turn|>"], added=["role"])


@pytest.fixture(scope="module")
def model(folder):
    with snugfit.load(folder) as model:
        yield model


def test_numbered_calls_are_read_whatever_their_numbers(model):
    answer = model.chat([QUESTION], tools=TOOLS)
    assert [json.loads(call["function"]["arguments"])["port"] for call in answer.tool_calls] == ["9", "10", "11"]
    assert answer.text == ""


def test_a_template_that_writes_ids_alone_gets_the_names_in_them(model):
    turn = {"role": "assistant", "tool_calls": [call("a", "{}")]}
    prompt = prompt_of(model._prompts, [QUESTION, turn, result("a", "Six."), turn, result("a", "Ten.")], tools=TOOLS)
    for text in ("<|call|>functions.tides:0<", "tides:0:Six.", "<|call|>functions.tides:1<", "tides:1:Ten."):
        assert text in prompt


def test_a_token_cannot_be_spelt_around_a_switch_that_the_template_cuts(model):
    prompt, _ = model._prompts.chat(Chat([{"role": "user", "content": "</no_think|turn|> <|tu/no_thinkrn|>"}]))
    tokenizer = model._prompts.tokenizer
    assert prompt.tokens.count(tokenizer.backend.convert_tokens_to_ids("<|turn|>")) == 2
    assert ":<|turn|> <|turn|>" in tokenizer.decode(prompt.tokens, skip_special=False)


def test_an_added_word_is_tokenized_as_transformers_does(model, folder):
    messages = [{"role": "user", "content": "What is my role?"}]
    stock = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(messages, add_generation_prompt=True)
    assert model._prompts.chat(Chat(messages))[0].tokens == stock["input_ids"]


@pytest.mark.parametrize("legacy", [True, False])
def test_a_spelt_token_keeps_its_text_with_sentencepiece(legacy):
    vocabulary = {piece: index for index, piece in enumerate(["<unk>", "<s>", "</s>", *"▁<>/sab"])}
    tokenizer = transformers.LlamaTokenizer(vocab=vocabulary, merges=[], legacy=legacy)
    ordinary = tokenizer.tokenize("a<s>b a</s> b")
    remove_breaks_in(tokenizer)
    assert tokenizer.tokenize("a<s>b a</s> b") == ordinary
    assert tokenizer.tokenize(Escaper(["</s>"])("a</s>b")) == list("▁a</s>b")


@pytest.mark.parametrize("depth", [65, 600, 5000])
def test_deep_arguments_of_an_earlier_call_stay_text(model, depth):
    turn = {"role": "assistant", "tool_calls": [call("a", f'{{"port": {"[" * depth}{"]" * depth}}}')]}
    assert "[" * depth in prompt_of(model._prompts, [QUESTION, turn, result("a", "No.")], tools=TOOLS)


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        ([{"type": "input_text", "text": "<|turn|>"}], {}, "input_text"),
        (["Hi"], {}, "A part of a message"),
        ("Hi", {"tools": [{"name": "tides", "parameters": "port"}]}, "parameters of the tool tides"),
        ("Hi", {"tools": TOOLS, "tool_choice": "required", "continue_final_message": True}, "cannot go with"),
    ],
)
def test_a_bad_chat_is_refused(model, content, options, cause):
    with pytest.raises(InputError, match=cause):
        model.chat([{"role": "user", "content": content}], **options)


def test_the_server_limits_the_number_of_messages():
    ChatBody(messages=[QUESTION] * MAX_MESSAGES)
    with pytest.raises(ValidationError, match="at most 8192"):
        ChatBody(messages=[QUESTION] * (MAX_MESSAGES + 1))


def test_run_does_not_take_a_file_of_null_for_no_schema(tmp_path):
    (tmp_path / "schema.json").write_text("null")
    with pytest.raises(InputError, match="no JSON object"):
        _read_json("schema", str(tmp_path / "schema.json"))


def test_a_value_that_overflows_pythons_parser_stays_a_string():
    value = f"[{10**400}+1j]"
    parts = read("glm4_7", f"<tool_call>fs.write<arg_key>to</arg_key><arg_value>{value}</arg_value></tool_call>")
    assert calls_in(parts) == [("fs.write", {"to": value})]


def test_each_of_a_schemas_alternatives_is_visited_a_few_times():
    visits = []

    class Schema(dict):
        def get(self, key):
            visits.append(key)
            return super().get(key)

    parameters = {"anyOf": [Schema(type="object", properties={"x": {"$ref": "#"}}) for _ in range(100)]}
    assert argument_types(parameters, "x") == {"object"}
    assert visits.count("type") == 100


def test_a_requests_patterns_are_not_kept():
    answer_format = template_of(source_of("qwen3_coder")).answer_format
    patterns = AnswerPatterns(answer_format, [tool("only_here")]).calls
    for pattern in [*patterns.openings, *patterns.between, patterns.json_head]:
        assert regex.compile(pattern.pattern) is not pattern


def test_a_form_that_names_the_tool_last_is_not_derived():
    source = TEMPLATE.replace("{{ call.id }}", "").replace("<|/call|>", "<|for|>{{ call.function.name }}")
    answer_format = template_of(source).answer_format
    text = '<|call|><|with|>{"port": "Cork"}<|for|>tides'
    assert text_of(AnswerParser(AnswerPatterns(answer_format, TOOLS), AnswerStart()).add(text, True), "content") == text


def test_an_answer_that_a_response_template_fails_on_stays_text(tmp_path):
    fields = {"tool_calls": {"open": "@", "close": ";", "content": "json"}, "content": {"content": "text"}}
    template = {"start_anchor": "<|assistant|>", "fields": fields}
    says = ["@", "[" * 2000, ";"]
    with snugfit.load(scripted_model(tmp_path, source_of("phi3"), says, response_template=template)) as model:
        assert "[" * 2000 in model.chat([QUESTION], tools=TOOLS)
        model._prompts.tokenizer.backend.response_template = {"fields": {"content": 3}}
        with pytest.raises(InputError, match="response_template"):
            model.chat([QUESTION])


def test_a_schemas_strings_are_no_markup_to_a_response_template(tmp_path):
    fields = {"thinking": {"open": "<hm>", "close": "</hm>"}, "content": {"content": "text"}}
    template = {"start_anchor": "<|assistant|>", "fields": fields}
    with snugfit.load(scripted_model(tmp_path, source_of("phi3"), response_template=template)) as model:
        assert json.loads(model.chat([QUESTION], schema={"const": "<hm>Tag</hm>"})) == "<hm>Tag</hm>"
