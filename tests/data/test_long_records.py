"""Reading data takes little memory, whatever the length or number of records."""

import hashlib
import io
import json
import random
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from snugfit.data import read_records, records, source
from snugfit.data.chats import text_of
from snugfit.data.lengths import MAX_WHOLE
from snugfit.data.pages import largest_pages
from snugfit.data.windows import shuffled_windows
from snugfit.utils.errors import DoesNotFitError, InputError
from tests.helpers.tiny import write_jsonl

MIB = 2**20


class Bytes:
    """One token a byte."""

    def __init__(self):
        self.start = [1]
        self.longest = 0

    def encode_record(self, record):
        text = record if isinstance(record, str) else "".join(text_of(turn["content"]) for turn in record)
        self.longest = max(self.longest, len(text))
        return [*self.start, *text.encode()]


@pytest.fixture
def peak():
    tracemalloc.start()
    yield lambda: tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()


def test_the_windows_of_ordinary_records_never_change():
    """A journal holds their digest, and would not resume."""
    rng = random.Random(0)
    texts = [rng.randbytes(size // 2).hex() for size in [100_000, *rng.choices(range(2, 900), k=60)]]
    chats = [[{"role": "user", "content": text}] for text in texts[::3]]
    corpus = [*texts, *chats, *texts[:9]]
    windows = [list(shuffled_windows(corpus, Bytes(), 128, seed=3, max_records=limit)) for limit in (25, 100)]
    assert hashlib.sha256(repr(windows).encode()).hexdigest()[:16] == "b552a6914105f441"


def test_a_long_text_gives_the_windows_of_the_same_text_in_a_txt_file(tmp_path):
    text = "".join(f"Line {number}.\n" for number in range(20_000)) + "no line end " * 20_000
    (tmp_path / "a.txt").write_text(text)
    encoder = Bytes()
    jsonl = write_jsonl(tmp_path / "a.jsonl", [{"text": text}])
    from_txt = list(shuffled_windows(read_records(tmp_path / "a.txt"), encoder, 512, seed=0, max_records=99))
    from_record = list(shuffled_windows(read_records(jsonl), encoder, 512, seed=0, max_records=99))
    assert from_record == from_txt
    assert encoder.longest == 100_000


@pytest.mark.parametrize("content", ["b" * MIB, [{"type": "text", "text": "b" * MIB}] * 2], ids=type)
def test_a_long_chat_keeps_its_beginning(content):
    chat = [{"role": "user", "content": "a"}, *[{"role": "assistant", "content": content}] * 2]
    encoder = Bytes()
    assert next(shuffled_windows([chat], encoder, 4, seed=0, max_records=1)) == [1, *b"abb"]
    assert encoder.longest == MAX_WHOLE


def test_drawn_records_and_their_later_windows_wait_on_disk(peak):
    texts = (f"{number:05}" * 4000 for number in range(400))
    windows = shuffled_windows(texts, Bytes(), 2048, seed=0, max_records=300)
    assert sum(len(window) - 1 for window in windows) == 300 * 20_000
    assert peak() < 2 * MIB


@pytest.mark.slow
@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize("arrange", [list, lambda texts: {"text": dict(enumerate(texts))}, lambda t: {"data": t}])
def test_a_json_document_is_streamed(tmp_path, peak, arrange, indent):
    (tmp_path / "a.json").write_text(json.dumps(arrange(["a" * 10_000] * 800), indent=indent))
    tracemalloc.reset_peak()
    assert sum(map(len, read_records(tmp_path / "a.json"))) == 8_000_000
    assert peak() < 2 * MIB


def parquet_of(texts, **options):
    sink = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table({"text": texts}), sink, **options)
    return sink.getvalue()


LINES = ("a" * 999 + "\n") * 4000
TURNS = [{"role": "user", "content": "a" * 1000}] * 4000
HUGE = {
    "a.jsonl": lambda: json.dumps({"text": LINES}).encode(),
    "text.json": lambda: json.dumps([{"text": LINES}]).encode(),
    "chat.json": lambda: json.dumps(TURNS).encode(),
    "record.json": lambda: json.dumps({"messages": TURNS}).encode(),
    "a.csv": lambda: f'text\n"{LINES}"\n'.encode(),
    "a.parquet": lambda: parquet_of([*"abcdefgh" * 100, LINES]),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", HUGE)
def test_a_record_beyond_the_spare_memory_is_refused_within_it(tmp_path, monkeypatch, peak, name):
    path = tmp_path / name
    path.write_bytes(HUGE[name]())
    assert list(read_records(path))[-1] in (LINES, TURNS)
    monkeypatch.setattr(records, "MIN_SPARE_MEMORY", 3 * MIB)
    tracemalloc.clear_traces()  # writing the file may have imported pandas, which stays in memory
    with pytest.raises(DoesNotFitError, match=f"{name}.*raise --max-memory"):
        list(read_records(path, max_memory=0))
    assert peak() < 3 * MIB


def test_a_record_has_a_limit_whatever_the_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(source, "MAX_RECORD", 10)
    with pytest.raises(InputError, match="line 2: longer than 10 characters"):
        list(read_records(write_jsonl(tmp_path / "a.jsonl", ["a", "a" * 20])))


@given(
    sizes=st.lists(st.integers(1, 5000), min_size=1, max_size=20),
    version=st.sampled_from(["1.0", "2.0"]),
    dictionary=st.booleans(),
    checksum=st.booleans(),
)
def test_page_sizes_are_read_from_their_headers(sizes, version, dictionary, checksum):
    options = {"data_page_version": version, "use_dictionary": dictionary, "write_page_checksum": checksum}
    file = io.BytesIO(parquet_of(["a" * size for size in sizes], data_page_size=1, write_batch_size=1, **options))
    chunk = pyarrow.parquet.read_metadata(file).row_group(0).column(0)
    dictionary_bytes, data_bytes = largest_pages(file, chunk)
    if dictionary:
        assert dictionary_bytes == sum(4 + size for size in set(sizes))
    else:
        assert dictionary_bytes == 0 and max(sizes) < data_bytes < max(sizes) + 16
