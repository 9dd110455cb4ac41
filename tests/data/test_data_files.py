import csv
import io
import json
import subprocess
import sys
import tracemalloc

import numpy
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from snugfit.data import hub, jsonstream, read_records, source
from snugfit.data.literals import parse_literal
from snugfit.utils.errors import InputError

USER = {"role": "user", "content": "Où, then?"}
ASSISTANT = {"role": "assistant", "content": 'Here;\n"now"'}
SYSTEM = {"role": "system", "content": "Be brief."}
CHAT = [USER, ASSISTANT]
Q = USER["content"]
A = ASSISTANT["content"]
S = SYSTEM["content"]


def jsonl(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def table(*rows, separator=","):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator="\n").writerows(rows)
    return text.getvalue()


@pytest.fixture
def read(tmp_path):
    def write_and_read(name, content, column=None):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return list(read_records(tmp_path / name, column))

    return write_and_read


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        ("plain", "plain"),
        ({"text": " kept \n"}, " kept \n"),
        ({" Content ": "a"}, "a"),
        ({"document": "a", "url": "b"}, "a"),
        ({"sentence": "a", "label": 1}, "a"),
        (CHAT, CHAT),
        ({"messages": CHAT, "text": "templated"}, CHAT),
        ({"messages": CHAT, "system": S}, [SYSTEM, *CHAT]),
        ({"Messages": [{"Role": " USER", "Content": Q}]}, [USER]),
        ({"messages": [{"role": "user", "content": [{"type": "text", "text": t} for t in (Q[:2], Q[2:])]}]}, [USER]),
        ({"conversations": [{"from": "human", "value": Q}, {"from": "gpt", "value": A}]}, CHAT),
        ({"instruction": Q, "input": "", "output": A}, CHAT),
        ({"instruction": "a", "input": "b", "output": A}, [{"role": "user", "content": "a\n\nb"}, ASSISTANT]),
        ({"instruction": "a", "context": "b", "response": A}, [{"role": "user", "content": "a\n\nb"}, ASSISTANT]),
        ({"prompt": Q, "completion": A}, CHAT),
        ({"prompt": [SYSTEM, USER], "completion": [ASSISTANT]}, [SYSTEM, *CHAT]),
        ({"system": S, "prompt": Q, "response": A}, [SYSTEM, *CHAT]),
        ({"problem": Q, "solution": A, "answer": "7"}, CHAT),
        ({"messages": CHAT, "tools": ["search"]}, CHAT),
        ({"query": Q, "response": A}, CHAT),
        ({"prompt": Q, "chosen": A, "rejected": "No."}, CHAT),
        ({"system": S, "question": Q, "chosen": A, "rejected": "No."}, [SYSTEM, *CHAT]),
        ({"prompt": Q, "chosen": CHAT, "rejected": [USER]}, CHAT),
        ({"prompt": [USER], "chosen": [ASSISTANT], "rejected": []}, CHAT),
        ({"chosen": CHAT, "rejected": [USER]}, CHAT),
        ({"chosen": "Human: Hi", "rejected": "Human: No"}, "Human: Hi"),
        ({"input": {"messages": [USER]}, "preferred_output": [ASSISTANT]}, CHAT),
        ({"question": Q, "answer": 0}, [USER, {"role": "assistant", "content": "0"}]),
        ({"question": Q, "answer": None}, [USER, {"role": "assistant", "content": ""}]),
    ],
)
def test_record_schemas(read, stored, expected):
    assert read("a.jsonl", jsonl(stored)) == read("a.json", json.dumps([stored])) == [expected]


def test_tool_calls_are_kept(read):
    call = {"role": "assistant", "content": None, "tool_calls": [{"id": "1", "function": {"name": "now"}}]}
    result = {"role": "tool", "content": "noon", "tool_call_id": "1"}
    assert read("a.jsonl", jsonl([USER, call, result])) == [[USER, {**call, "content": ""}, result]]


PAIR = {"question": Q, "answer": A}
CLEAN_FILES = [
    ("a.txt", "One é\n\nTwo\n", ["One é\n\nTwo\n"]),
    ("a.md", "# One\n", ["# One\n"]),
    ("a.jsonl", jsonl(PAIR, PAIR), [CHAT, CHAT]),
    ("a.ndjson", "\n \n" + jsonl({"text": ""}, None, {}, {"messages": []}, PAIR) + "\n", [CHAT]),
    ("a.json", json.dumps([PAIR, "b"], indent=1), [CHAT, "b"]),
    ("a.json", json.dumps({"version": "1", "data": [PAIR]}), [CHAT]),
    ("a.json", json.dumps({"text": "a", "tags": ["b"]}), ["a"]),
    ("a.json", json.dumps({"messages": CHAT}), [CHAT]),
    ("a.json", json.dumps(CHAT), [CHAT]),
    ("a.json", jsonl(PAIR, PAIR), [CHAT, CHAT]),
    *(("a.csv", table([" Question", "ANSWER "], [Q, A], separator=s), [CHAT]) for s in ",;\t"),
    ("a.tsv", table(PAIR, [Q, A], separator="\t"), [CHAT]),
    ("a.csv", "Export, May\n\n" + table(PAIR, ["", ""], [Q, A], separator=";"), [CHAT]),
    ("a.csv", table(["", "messages"], [0, json.dumps(CHAT)]), [CHAT]),
    ("a.csv", 'id, text\n1, "a, b"\n', ["a, b"]),
    ("a.csv", "id,text,,\n1, a,,\n", [" a"]),
    ("a.csv", 'text\na, b\n"c; d"\n', ["a, b", "c; d"]),
    ("a.csv", "sep=;\nsentence;label\na, b;0\n", ["a, b"]),
    ("a.csv", '#TYPE System.Management.Automation.PSCustomObject\n"Body"\n"a"\n', ["a"]),
    ("a.csv", "id,id,text\n1,2,a\n", ["a"]),
    ("a.tsv", 'text\tn\n"One\t1\ntwo"\t2\n', ['"One', 'two"']),
    ("a.tsv", 'text\tn\n"Hi"\t1\n"Hi," she said.\t2\n', ['"Hi"', '"Hi," she said.']),
    ("a.tsv", 'text\n"Hi," she said.\n"One\n', ['"Hi," she said.', '"One']),
    ("a.tsv", table(["text"], [A], ["b"], separator="\t"), [A, "b"]),
    ("a.tsv", table(["text", "n"], ['"Hi"', 1], ["a\tb", 2], separator="\t"), ['"Hi"', "a\tb"]),
    ("a.csv", "sentence,label\n,0\na,1.5E+03\n1984,NaN\n", ["a", "1984"]),
]


@pytest.mark.parametrize(("name", "content", "expected"), CLEAN_FILES)
def test_files_read_alike_however_they_are_saved(read, name, content, expected):
    assert read(name, content) == expected
    assert read(name.upper(), "\ufeff" + content.replace("\n", "\r\n")) == expected
    for encoding in ("utf-16-le", "utf-16-be", "utf-32-le"):
        assert read(name, ("\ufeff" + content).encode(encoding)) == expected
    assert read(name, content.encode("cp1252")) == expected


@pytest.mark.parametrize("text", ["naïve", "£5", "5 €", "Café \u2013 „groß“", "a\n" * 2**20 + "é"], ids=len)
def test_excels_encoding_is_read_and_reported_once(read, caplog, text):
    assert "".join(read("a.txt", text.encode("cp1252"))) == text
    assert len(caplog.messages) == 1 and "windows-1252" in caplog.text


@pytest.mark.parametrize(
    ("encoding", "line"),
    [
        ("cp1250", "Zażółć gęślą jaźń. Port zbudowano dwukrotnie, a pierwszą ścianę zabrał sztorm."),
        ("cp1250", "Přístav byl postaven dvakrát a první zeď odnesla bouře."),
        ("cp1252", "Le port a été construit deux fois, et la première digue a été emportée par la tempête."),
        ("cp1252", "The harbour cost £5 million, and its first wall was taken by a storm."),
        ("cp1254", "Liman iki kez inşa edildi ve ilk duvar yıkıldı."),  # noqa: RUF001
        ("cp1251", "Гавань была построена дважды, и первую стену унёс шторм"),
        ("cp932", "港は二度建設されました。最初の壁は嵐で流されました。"),
        ("cp949", "항구는 두 번 건설되었습니다. 첫 번째 벽은 폭풍에 휩쓸렸습니다."),
    ],
)
def test_excels_code_pages_for_other_languages_are_read(read, encoding, line):
    assert read("a.csv", ("text\r\n" + f'"{line}"\r\n' * 9).encode(encoding)) == [line] * 9


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff"), min_size=1), st.integers(1, 200))
def test_unicode_is_never_misread(tmp_path_factory, text, repeats):
    path = tmp_path_factory.getbasetemp() / "unicode.txt"
    text = f"{text * repeats}."
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        path.write_bytes(text.encode(encoding))
        assert list(read_records(path)) == [text]


ORIENTS = ["columns", "index", "records", "split", "table"]


@pytest.mark.slow
@pytest.mark.parametrize("index", [None, ["first", "second"]])
@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"n": [1, None], "text": [Q, A]}, [Q, A]),
        ({"question": [Q, Q], "answer": [A, A]}, [CHAT, CHAT]),
        ({"messages": [CHAT, [USER]], "source": ["a", "b"]}, [CHAT, [USER]]),
        ({"prompt": [Q, Q], "chosen": [CHAT, CHAT]}, [CHAT, CHAT]),
    ],
)
def test_each_export_of_pandas(read, columns, index, expected):
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame(columns, index)
    for orient in ORIENTS:
        assert read("a.json", frame.to_json(orient=orient)) == expected, orient
    assert read("a.json", json.dumps(columns)) == expected
    assert read("a.json", frame.to_json(orient="records", lines=True)) == expected
    assert read("a.csv", frame.to_csv()) == read("a.tsv", frame.to_csv(sep="\t")) == expected
    assert read("a.parquet", frame.to_parquet()) == expected
    assert read("a.csv", pandas.read_parquet(io.BytesIO(frame.to_parquet())).to_csv()) == expected  # NumPy's spelling


@pytest.mark.parametrize("count", [2, 1100])
def test_exports_of_pandas_with_no_known_name(read, count):
    pandas = pytest.importorskip("pandas")
    texts = [f"text {number}" for number in range(count)]
    for stored in (pandas.DataFrame({"sentence": texts, "label": 1}), pandas.DataFrame(texts), pandas.Series(texts)):
        for orient in {*ORIENTS, "values"}:
            assert read("a.json", stored.to_json(orient=orient)) == texts, orient


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda children: st.lists(children, max_size=3) | st.dictionaries(st.text(), children, max_size=3),
    max_leaves=6,
)


@given(st.lists(JSON_VALUES, max_size=6), st.integers(1, 40), st.sampled_from([None, 1]))
def test_streamed_json_is_the_same_wherever_it_is_split(tmp_path_factory, values, piece, indent):
    path = tmp_path_factory.getbasetemp() / "streamed.json"
    path.write_text(json.dumps(values, indent=indent))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(source, "PIECE", piece)
        patch.setattr(jsonstream, "READ_AHEAD", 1)
        stream = jsonstream.JsonStream(source.DataFile(path, None, 2**20))
        assert [stream.value() for _ in stream.labels()] == values
        assert not stream.peek()


@given(st.lists(st.text(st.characters(codec="utf-8")) | st.sampled_from(["} {", "array(", "'\"\\"]), min_size=1))
def test_pythons_and_numpys_spellings_of_a_chat(texts):
    chat = [{"role": "user", "content": text} for text in texts]
    assert parse_literal(str(chat), "cell") == parse_literal(str(numpy.array(chat)), "cell") == chat


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "a.parquet"])
def test_data_column_settles_what_is_ambiguous(read, name):
    def stored(row):
        sink = io.BytesIO()
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), sink)
        contents = {"a.csv": table(row, row.values()), "a.json": jsonl([row]), "a.parquet": sink.getvalue()}
        return contents.get(name, jsonl(row))

    row = {"Title": Q, "Body": A, "log": CHAT}
    with pytest.raises(InputError, match=r"'title', 'body', 'log'.*--data-column"):
        read(name, stored(row))
    assert read(name, stored(row), "body") == read(name, stored(row | {"text": "other"}), "Body") == [A]
    assert read(name, stored(row), "log") == read(name, stored(row), "title,body") == [CHAT]
    with pytest.raises(InputError, match="--data-column bdy is not among the fields 'Title', 'Body', 'log'"):
        read(name, stored(row), "bdy")


@pytest.mark.parametrize("field", ["context", "input", "system"])
@pytest.mark.parametrize("value", [[["Title", ["A sentence."]]], {"title": ["Title"]}])
def test_a_list_or_object_beside_a_pair_is_left_unused(read, caplog, field, value):
    content = jsonl({"question": Q, "answer": A, field: value})
    assert read("a.jsonl", content) == read("a.jsonl", content, "question,answer") == [CHAT]
    assert f"ignoring '{field}'" in caplog.text


@pytest.mark.parametrize(
    ("content", "titles"),
    [
        ("title,kind\na,video\nb,text\nc,image\n", ["a", "b", "c"]),
        (",title,kind\n0,a,text\n1,b,video\n", ["a", "b"]),
        ('title;body\na;"one\ntext\ntwo"\n', ["a"]),
    ],
)
def test_a_row_that_holds_a_fields_name_is_not_the_header(read, content, titles):
    with pytest.raises(InputError, match=r"'title'.*--data-column"):
        read("a.csv", content)
    assert read("a.csv", content, "title") == titles


def test_data_column_finds_a_header_below_a_line_that_is_as_wide(read):
    assert read("a.csv", "Exported,May\n" + table(PAIR, [Q, A]), ",".join(PAIR)) == [CHAT]


def test_data_column_in_data_with_no_names(read):
    assert read("a.json", json.dumps([[Q, A]]), "1") == [A]
    assert read("a.json", json.dumps({"train": [PAIR], "test": ["b", "c"]}), "train") == [CHAT]
    for name, content in (("a.txt", "a"), ("a.jsonl", jsonl("a"))):
        with pytest.raises(InputError, match="Leave out --data-column"):
            read(name, content, "text")


@pytest.mark.parametrize("name", ["text", "sentence"])
def test_columns_that_are_not_used_are_not_decoded(tmp_path, caplog, name):
    beyond_datetime = pyarrow.array([2**62], pyarrow.timestamp("ms"))
    pyarrow.parquet.write_table(pyarrow.table({name: ["a"], "at": beyond_datetime}), tmp_path / "a.parquet")
    assert list(read_records(tmp_path / "a.parquet")) == ["a"]
    assert "ignoring 'at'" in caplog.text


def test_long_csv_field(read):
    assert read("a.csv", table(["id", "text"], [1, "a, " * 100_000])) == ["a, " * 100_000]


@pytest.mark.parametrize("line", ["A line of text.\n", "no line ends "])
def test_running_text_comes_whole_in_pieces(read, line):
    pieces = read("a.txt", line * 20_000)
    assert "".join(pieces) == line * 20_000
    assert max(map(len, pieces)) <= 100_000
    assert all(piece.endswith("\n") for piece in pieces) == line.endswith("\n")


def test_parquet_with_mixed_schemas(tmp_path):
    columns = {"text": ["a", None, ""], "messages": [None, [USER, {**ASSISTANT, "name": "b"}], None]}
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "a.parquet")
    assert list(read_records(tmp_path / "a.parquet")) == ["a", [USER, {**ASSISTANT, "name": "b"}]]


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.csv"])
def test_memory_does_not_grow_with_the_file(tmp_path, name):
    (tmp_path / name).write_text('"text"\n' + f'"{"a" * 10_000}"\n' * 800)
    tracemalloc.start()
    count = sum(1 for _ in read_records(tmp_path / name))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count > 1
    assert peak < 2_000_000


@pytest.mark.parametrize(
    ("name", "content", "notice"),
    [
        ("a.jsonl", jsonl({"body": "a"}, {"body": "b"}), "only string field, 'body'"),
        ("a.jsonl", jsonl(*[{"text": "a", "title": "b"}] * 2), "ignoring 'title'"),
        ("a.json", json.dumps({"data": ["a"], "note": "b"}), "the list 'data'"),
        ("a.csv", "Export\ntext\na\n", "header is on line 2"),
        ("a.csv", "text\na\nTotal\n", "line 3: reading 'Total' as a record"),
        ("a.csv", "text\na, b\nc, d\n", "line 2: there is one column"),
    ],
)
def test_inferences_and_omissions_are_reported_once(read, caplog, name, content, notice):
    read(name, content)
    assert len(caplog.messages) == 1
    assert notice in caplog.messages[0]


BAD_FILES = [
    ("a.txt", " \n\n", "no text"),
    ("a.json", "", "no text"),
    ("a.csv", "", "no header"),
    ("a.csv", "text\n", "no text"),
    ("a.xlsx", "a", "unknown file type"),
    ("a.txt", ("é" + " " * 300 + "\n").encode() + "é".encode("latin-1"), "line 2: not utf-8"),
    ("a.txt", "ab".encode("utf-16")[:-1], "line 1"),
    ("a.txt", "a".encode("utf-16-le"), "line 1: holds a NUL.*UTF-16"),
    ("a.parquet", "a", "not readable as Parquet"),
    ("a.jsonl", '"a"\n\n{"text": ', r"line 3: not valid JSON \(Expecting value: column"),
    ("a.json", '[\n"a",\n"b" "c"]', "not valid JSON.*line 3"),
    ("a.json", "[" * 200_000, "nested too deeply"),
    ("a.jsonl", jsonl([PAIR]), r"line 1: .*\.json file"),
    ("a.jsonl", jsonl(7), "line 1: 7 is not a record"),
    ("a.jsonl", jsonl({"x": "a", "y": "b"}), "line 1: .*'x', 'y'.*--data-column.*text.*messages.*instruction"),
    ("a.jsonl", jsonl(PAIR, {"answer": A}), "line 2: no known schema"),
    ("a.jsonl", jsonl({"x": "a"}, {"y": "b"}), "line 2: no known schema"),
    ("a.jsonl", jsonl({"text": "a", "Text": "b"}), "2 fields are named 'text'"),
    ("a.jsonl", jsonl({"text": ["a"]}), "'text' holds a list"),
    ("a.jsonl", jsonl({"text": "\ud83d"}), "half a character"),
    ("a.jsonl", jsonl([{"role": "narrator", "content": "a"}]), "role 'narrator'"),
    ("a.json", json.dumps({"messages": [{"role": "user", "text": "a"}]}), "Put its text in 'content'"),
    ("a.jsonl", jsonl([{"role": "user", "content": [{"type": "image_url"}]}]), "marks 1 places for images"),
    ("a.csv", table(["messages"], [str(CHAT)[:-1]]), "line 2: the chat: neither JSON nor"),
    ("a.csv", table(["messages"], ["[{'role': print('a')}]"]), "line 2: the chat: neither JSON nor"),
    ("a.json", '{"text": "a",\n}', "not valid JSON.*line 2"),
    ("a.json", '["a",\n]', "not valid JSON.*line 2"),
    ("a.json", '[\n"a"] 1', "Extra data"),
    ("a.json", json.dumps({"question": ["a", "b"], "answer": ["c"]}), "do not have the same rows"),
    ("a.json", json.dumps({"columns": ["text"], "data": [["a", "b"]]}), "record 1: not a list with a cell"),
    ("a.jsonl", jsonl({"messages": CHAT, "tools": [{}]}), "the tools: {} has no 'name'"),
    ("a.csv", 'id,text\n1,"a\nb"\n2,c,d\n', "line 4: 3 cells"),
    ("a.csv", 'id,text\n1,"a\n2,b\n', "line 2: unexpected end"),
    ("a.csv", "text,text\na,b\n", "line 1: 2 fields"),
]


@pytest.mark.parametrize(("name", "content", "message"), BAD_FILES, ids=[case[2] for case in BAD_FILES])
def test_errors_name_the_file_and_the_cause(read, name, content, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read(name, content)


MISSING_FILES = ["a.jsonl", "data/A.TXT", "a.jsonl.gz", "a.csv:train", "./a", "a/b/c", ""]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        *((name, "no such file") for name in MISSING_FILES),
        ("owner/name:config", "its `datasets` extra"),
    ],
)
def test_only_names_go_to_the_datasets_extra(tmp_path, monkeypatch, data, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(InputError, match=message):
        list(read_records(data))


def test_import_loads_no_heavy_library():
    code = "import sys, snugfit.data; assert not {'torch', 'transformers', 'pyarrow', 'datasets'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.fixture
def datasets(tmp_path_factory, monkeypatch):
    module = pytest.importorskip("datasets")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(module.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(module.config, "HF_DATASETS_CACHE", tmp_path_factory.mktemp("cache"))
    return module


@pytest.mark.usefixtures("datasets")
def test_folder_with_configs_splits_and_the_row_limit(tmp_path, monkeypatch, caplog):
    for name in ("train", "test", "other"):
        (tmp_path / f"{name}.jsonl").write_text(jsonl(*[{"text": name}] * 3))
    splits = [{"split": name, "path": f"{name}.jsonl"} for name in ("test", "train")]
    configs = [{"config_name": "default", "data_files": splits}, {"config_name": "b", "data_files": "other.jsonl"}]
    (tmp_path / "README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")
    assert list(read_records(f"{tmp_path}::test")) == ["test"] * 3
    assert list(read_records(f"{tmp_path}:b")) == ["other"] * 3
    monkeypatch.setattr(hub, "MAX_ROWS", 2)
    assert list(read_records(tmp_path)) == ["train"] * 2
    assert "first 2 rows" in caplog.text
    with pytest.raises(InputError, match=r"cannot read this data set.*'nope'"):
        list(read_records(f"{tmp_path}:nope"))


@pytest.mark.parametrize(
    ("splits", "chosen"),
    [(["train_a", "train"], "train"), (["test", "train_sft"], "train_sft"), (["test"], "test"), (["a", "b"], None)],
)
def test_choice_of_split_in_a_saved_folder(datasets, tmp_path, caplog, splits, chosen):
    datasets.DatasetDict({name: datasets.Dataset.from_dict({"text": [name]}) for name in splits}).save_to_disk(tmp_path)
    assert list(read_records(tmp_path / splits[0])) == [splits[0]]
    caplog.clear()
    if chosen:
        assert list(read_records(tmp_path)) == [chosen]
        assert f"split '{chosen}'" in caplog.text
    else:
        with pytest.raises(InputError, match="splits are a, b"):
            list(read_records(tmp_path))
