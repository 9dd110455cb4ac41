"""A model's text files, as editors save them."""

import gc
import shutil

import pytest
import transformers

import snugfit
from snugfit.architectures.meta_model import MetaModel
from snugfit.checkpoint.reader import Checkpoint
from snugfit.model.tokenizer import Tokenizer
from snugfit.utils.errors import InputError
from tests.helpers.tiny import TEMPLATE

CHAT = [{"role": "user", "content": "Où?"}]


def tokens(folder):
    tokenizer = Tokenizer(MetaModel(Checkpoint(folder)))
    assert tokenizer.backend.name_or_path == str(folder)
    return tokenizer.encode(tokenizer.render(CHAT, add_generation_prompt=True)), tokenizer.end_token


def contents(folder):
    return {path: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_a_folder_saved_on_windows_gives_the_same_tokens(source, tmp_path, monkeypatch, encoding):
    (source / "chat_template.jinja").write_text(f"é\n{TEMPLATE}\n", "utf-8")
    (source / "special_tokens_map.json").write_text('{\n"eos_token": "</s>"}')
    saved = shutil.copytree(source, tmp_path / "saved")
    for path in [*saved.glob("*.json"), *saved.glob("*.jinja")]:
        path.write_text(path.read_text("utf-8"), encoding, newline="\r\n")
    before = contents(saved)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    assert tokens(saved) == tokens(source)
    gc.collect()
    assert contents(saved) == before
    assert not list(tmp_path.glob("snugfit-*"))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("tokenizer_config.json", b'{"eos_token": "</s>",}'),
        ("tokenizer_config.json", '{"eos_token": "é"}'.encode("cp1252")),
        ("tokenizer_config.json", b'{"model_max_length": "512"}'),
        ("special_tokens_map.json", b""),
        ("tokenizer.json", b"\xef\xbb\xbf// note\n{}"),
        ("tokenizer.json", b"{}"),
        ("chat_template.jinja", "é".encode("cp1252")),
        ("chat_template.jinja", b"{% if"),
        ("chat_template.jinja", b""),
    ],
)
def test_a_file_that_cannot_be_read_is_named(source, name, content):
    (source / name).write_bytes(content)
    with pytest.raises(InputError, match=name):
        tokens(source)


def test_what_is_written_from_such_a_folder_loads_in_transformers(source, out):
    for name in ("tokenizer_config.json", "tokenizer.json", "chat_template.jinja"):
        (source / name).write_text((source / name).read_text("utf-8"), "utf-16")
    assert snugfit.compress(source, out, algorithm="rtn", progress=False).passed
    assert transformers.AutoTokenizer.from_pretrained(out).chat_template == TEMPLATE
