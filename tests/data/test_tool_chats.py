"""Calibration chats with tools, in OpenAI's and ShareGPT's forms."""

import json

import pyarrow
import pyarrow.parquet
import pytest

from snugfit.architectures.meta_model import MetaModel
from snugfit.checkpoint.reader import Checkpoint
from snugfit.data import read_records
from snugfit.model.tokenizer import Tokenizer
from tests.helpers.tiny import TEMPLATE, save_tokenizer, write_jsonl

FUNCTION = {"name": "tide", "parameters": {"properties": {"port": {"type": "string"}}}}
TOOL = {"type": "function", "function": FUNCTION}
CALL = {"name": "tide", "arguments": {"port": "Sète"}}
ARGUMENTS = '{"port": "Sète"}'
QUESTION = {"role": "user", "content": "When?"}


def openai(arguments=ARGUMENTS):
    call = {"id": "call00001", "type": "function", "function": {"name": "tide", "arguments": arguments}}
    result = {"role": "tool", "tool_call_id": "call00001", "content": "At six."}
    return {
        "messages": [QUESTION, {"role": "assistant", "content": None, "tool_calls": [call]}, result],
        "tools": [TOOL],
    }


FORMS = [
    openai(),
    openai(CALL["arguments"]) | {"tools": json.dumps([TOOL])},
    {
        "messages": [
            QUESTION,
            {"role": "assistant", "function_call": CALL},
            {"role": "function", "content": "At six."},
        ],
        "functions": [FUNCTION],
    },
    {
        "conversations": [
            {"from": "human", "value": "When?"},
            {"from": "function_call", "value": json.dumps(CALL)},
            {"from": "observation", "value": "At six."},
        ],
        "tools": json.dumps([FUNCTION]),
    },
]


def template(arguments):
    return (
        "{{ tools | tojson if tools }}{% for m in messages %}[{{ m.role }}{{ m.tool_call_id }}]{{ m.content or '' }}"
        f"{{% for c in m.tool_calls or [] %}}{{{{ c.id }}}} {{{{ c.function.name }}}}{arguments}"
        "{% endfor %}{% endfor %}"
    )


def prompts(source, path):
    tokenizer = Tokenizer(MetaModel(Checkpoint(source)))
    return [tokenizer.decode(tokenizer.encode_record(record)) for record in read_records(path)]


@pytest.mark.parametrize(
    ("chat_template", "arguments"),
    [
        (template("{{ c.function.arguments | tojson }}"), ARGUMENTS),
        (template("{% for k, v in c.function.arguments | items %}{{ k }}={{ v }}{% endfor %}"), "port=Sète"),
        (template("{{ '' + c.function.arguments }}"), ARGUMENTS),
        (template("{{ c.function.arguments }}"), ARGUMENTS),
    ],
    ids=["json", "tags", "joined", "printed"],
)
def test_each_form_gives_the_prompt_that_the_template_is_made_for(source, tmp_path, chat_template, arguments):
    save_tokenizer(source, chat_template)
    expected = f"{json.dumps([TOOL])}[user]When?[assistant]call00001 tide{arguments}[toolcall00001]At six."
    assert prompts(source, write_jsonl(tmp_path / "a.jsonl", FORMS)) == [expected] * len(FORMS)


def test_what_a_template_leaves_out_is_written_as_text(source, tmp_path, caplog):
    save_tokenizer(source, TEMPLATE)
    [prompt] = prompts(source, write_jsonl(tmp_path / "a.jsonl", [openai()]))
    assert prompt.startswith(f"[system]You may call these functions:\n{json.dumps(FUNCTION)}\n")
    assert prompt.endswith(f'<tool_call>{{"name": "tide", "arguments": {ARGUMENTS}}}</tool_call>[tool]At six.')
    assert "written as text" in caplog.text


def test_tools_that_the_system_turn_has_are_not_given_twice(source, tmp_path):
    save_tokenizer(source, template(""))
    record = {"messages": [{"role": "system", "content": "<tools>tide</tools>"}, QUESTION], "tools": [TOOL]}
    assert prompts(source, write_jsonl(tmp_path / "a.jsonl", [record])) == ["[system]<tools>tide</tools>[user]When?"]


def test_parquet_lends_no_record_the_keys_of_another(tmp_path):
    other = {"type": "function", "function": {"name": "now", "parameters": {"properties": {"zone": {"type": "a"}}}}}
    rows = [openai(CALL["arguments"]), openai({"zone": "UTC"}) | {"tools": [other]}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    chats = list(read_records(tmp_path / "a.parquet"))
    assert chats == list(read_records(write_jsonl(tmp_path / "a.jsonl", rows)))
    assert [chat.tools for chat in chats] == [[TOOL], [other]]


def test_a_huge_call_is_not_tokenized_whole(source, tmp_path):
    save_tokenizer(source, template("{{ c.function.arguments | tojson }}"))
    [prompt] = prompts(source, write_jsonl(tmp_path / "a.jsonl", [openai({"port": "a" * 2**20})]))
    assert len(prompt) == 2**18
