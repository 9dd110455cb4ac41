"""Checkpoints and unfinished runs that snugfit 9e0197b wrote. stored/write.py says how."""

import json
import tarfile
from pathlib import Path
from unittest.mock import Mock

import pytest
from safetensors.torch import load_file

import snugfit
from snugfit.checkpoint.record import read_record
from tests.helpers.folders import names_in
from tests.helpers.tiny import edit_tensors, random_ids, relative_error

PUBLISHED = {
    "config.json",
    "model.safetensors",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "LICENSE",
    "README.md",
    "SOURCE_README.md",
    "snugfit.json",
    "snugfit-report.html",
}


@pytest.fixture
def runs(tmp_path, monkeypatch):
    """The options of each unfinished run, by its output."""
    with tarfile.open(Path(__file__).parents[1] / "stored/9e0197b.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return json.loads(Path("runs.json").read_text())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["finished-data", "finished-w4a8"])
def test_a_checkpoint_verifies_and_gives_the_logits_that_it_gave(runs, name):
    assert snugfit.verify(name, against="source", progress=False).passed
    with snugfit.load(name, dtype="float32") as model:
        assert relative_error(model.logits(random_ids(8)), load_file(f"{name}.safetensors")["logits"]) < 1e-4


def test_a_checkpoint_is_overwritten_but_for_the_files_that_may_be_the_users(runs):
    assert snugfit.compress("source", "finished-data", overwrite=True, **runs["data"]).passed
    assert names_in("finished-data") == {*PUBLISHED, ".env", "logs"}


@pytest.mark.parametrize("name", ["data", "own-text", "bits"])
def test_a_run_resumes_and_publishes_none_of_its_earlier_copies(runs, name):
    work_dir = Path(f".{name}.partial")
    first_block = json.loads((work_dir / "journal/block-1.json").read_text())["checksums"]
    assert (work_dir / "model/.env").exists() and first_block
    report = snugfit.compress("source", name, **runs[name])
    assert (report.passed, report.resumed_layers) == (True, 1)
    assert first_block.items() <= read_record(Path(name))["crc32"].items()
    assert names_in(name) == PUBLISHED and not work_dir.exists()


def test_a_gguf_run_is_finished_in_the_scheme_that_it_began_with(runs, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("snugfit.compression.execution.verify_loaded", Mock(side_effect=KeyboardInterrupt))
        snugfit.compress("source", "gguf", **runs["gguf"])
    report = snugfit.compress("source", "gguf", **runs["gguf"])
    assert (report.passed, report.resumed_layers) == (True, 2)
    assert snugfit.inspect("gguf").schemes == {"Q4_0": 14, "Q8_0": 2}


def test_a_run_resumes_with_the_files_that_it_now_has_to_ask_for(runs):
    assert snugfit.compress("source", "data", copy="logs", **runs["data"]).resumed_layers == 1
    assert names_in("data") == {*PUBLISHED, "logs"}


def test_a_run_of_another_source_is_still_refused(runs):
    edit_tensors(Path("source"), lambda tensors: tensors["model.norm.weight"].add_(1))
    with pytest.raises(snugfit.InputError, match=r"differs from this one in: the source model\."):
        snugfit.compress("source", "data", **runs["data"])


def test_unpacked_w4a8_blocks_are_done_again(runs, caplog):
    for name in ("w4a8", "unbroken"):
        assert snugfit.compress("source", name, **runs["w4a8"]).passed
    assert "older layout" in caplog.text and names_in("w4a8") == PUBLISHED
    assert json.loads(Path("w4a8/config.json").read_text())["quantization_config"]["format"] == "pack-quantized"
    assert Path("w4a8/model.safetensors").read_bytes() == Path("unbroken/model.safetensors").read_bytes()
