"""Data in memory gives the records that the same data gives in a file."""

import copy
import io
from itertools import count

import datasets
import pandas as pd
import pytest
from PIL import Image

from snugfit import InputError
from snugfit.data import hub, read_records
from snugfit.data.given import as_data
from tests.helpers.tiny import write_jsonl

ROWS = [
    {"messages": [{"role": "user", "content": f"{n}?"}, {"role": "assistant", "content": f"{n}."}], "id": n}
    for n in range(6)
]
FORMS = {
    "records": lambda rows: rows,
    "chats": lambda rows: (tuple(row["messages"]) for row in rows),
    "data set": lambda rows: datasets.Dataset.from_list(rows).with_format("numpy"),
    "transform": lambda rows: datasets.Dataset.from_dict({"n": range(6)}).with_transform(
        lambda batch: {"messages": [rows[n]["messages"] for n in batch["n"]]}
    ),
    "splits": lambda rows: datasets.DatasetDict(test=None, train=datasets.Dataset.from_list(rows)),
    "stream": lambda rows: datasets.Dataset.from_list(rows).to_iterable_dataset().map(dict),
    "frame": pd.DataFrame,
}


def read(data, column=None):
    return list(read_records(as_data(data), column))


@pytest.mark.parametrize("form", FORMS)
def test_each_form_is_read_as_a_file_is_and_left_unchanged(tmp_path, form):
    rows = copy.deepcopy(ROWS)
    assert read(FORMS[form](rows)) == read(write_jsonl(tmp_path / "data.jsonl", ROWS))
    assert rows == ROWS


def test_an_endless_iterable_is_cut_and_a_long_data_set_is_read_evenly(monkeypatch, caplog):
    monkeypatch.setattr(hub, "MAX_ROWS", 3)
    assert read(f"text {n}" for n in count()) == ["text 0", "text 1", "text 2"]
    assert "only the first 3" in caplog.text
    texts = list("abcdefghi")
    assert read(texts) == texts
    assert read(datasets.Dataset.from_dict({"body": texts, "title": texts[::-1]}), "body") == ["a", "d", "g"]


@pytest.mark.parametrize("wrap", [list, datasets.Dataset.from_list])
def test_an_image_in_memory_keeps_its_pixels(image, wrap):
    original = Image.open(image).copy()
    ((question, _),) = read(wrap([{"image": original, "question": "What?", "answer": "Noise."}]))
    assert Image.open(io.BytesIO(question["content"][0]["image"])).tobytes() == original.tobytes()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "no text in it"),
        (3, "data has the type int"),
        ({"text": ["a"]}, "data has the type dict"),
        (["a", 2.5], "item 2: 2.5 is not a record"),
        ([{"input_ids": [1, 2]}], "only token ids"),
    ],
)
def test_what_is_not_text_is_refused(data, message):
    with pytest.raises(InputError, match=message):
        read(data)
