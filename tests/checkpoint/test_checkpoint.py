import json
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import snugfit
from snugfit.checkpoint.header import TensorSpec
from snugfit.checkpoint.reader import INDEX, Checkpoint
from snugfit.checkpoint.writer import ShardWriter
from snugfit.formats.codecs.tensors import DTYPES, read_tensor, write_tensors
from tests.helpers.tiny import edit_json, edit_tensors, make_model, tensors_of

specs = st.builds(
    TensorSpec, st.sampled_from(["BF16", "F32", "I64", "U8"]), st.lists(st.integers(1, 9), max_size=3).map(tuple)
)


@given(st.lists(specs, min_size=1, max_size=12), st.integers(1, 3000), st.randoms())
def test_shards_filled_in_any_order_are_read_by_the_safetensors_library(specs, limit, rng):
    named = {f"t{index}": spec for index, spec in enumerate(specs)}
    tensors = {name: torch.randint(99, spec.shape).to(DTYPES[spec.dtype]) for name, spec in named.items()}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        writer = ShardWriter(folder, named, limit)
        write_tensors(writer, dict(rng.sample(list(tensors.items()), len(tensors))))
        writer.finish()
        (folder / "config.json").write_text("{}")
        checkpoint = Checkpoint(folder)
        torch.testing.assert_close(tensors_of(folder), tensors)
        torch.testing.assert_close({name: read_tensor(checkpoint, name) for name in named}, tensors)
    for shard in checkpoint.weight_files:
        sizes = [tensor.nbytes for tensor in checkpoint.tensors.values() if tensor.path.name == shard]
        assert sum(sizes) <= limit or len(sizes) == 1


def truncate(path):
    path.write_bytes(path.read_bytes()[:-100])


def lie_about_a_shape(path):
    path.write_bytes(path.read_bytes().replace(b"[264,128]", b"[964,128]", 1))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda f: truncate(f / "model.safetensors"), r"model.safetensors is cut short.*inside model\."),
        (lambda f: (f / "model.safetensors").write_bytes(b""), "model.safetensors is cut short"),
        (lambda f: (f / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1"), "Git LFS"),
        (lambda f: lie_about_a_shape(f / "model.safetensors"), "the header gives .*weight 67,584 bytes"),
        (lambda f: (f / "model.safetensors").unlink(), "has no weights"),
        (lambda f: (f / "config.json").unlink(), "no config.json"),
        (lambda f: (f / "config.json").write_text("{,"), "config.json is not valid JSON"),
        (lambda f: (f / "config.json").write_text("[" * 100_000), "config.json is not valid JSON"),
        (lambda f: edit_json(f / "config.json", model_type="yak"), "'yak' is not supported by transformers"),
        (lambda f: edit_json(f / "config.json", intermediate_size=512), r"gate_proj.weight has shape \[256, 128\]"),
        (lambda f: edit_json(f / "config.json", num_hidden_layers=3), "model.layers.2.* is missing"),
        (lambda f: edit_json(f / "config.json", num_hidden_layers=10**9), "layers cannot be made"),
        (lambda f: edit_json(f / "config.json", hidden_size="wide"), "does not describe a usable model"),
        (lambda f: (f / "tokenizer.json").write_text("{}"), "tokenizer in .* cannot be read"),
        (
            lambda f: edit_tensors(f, lambda t: t["model.layers.1.mlp.up_proj.weight"][5, 7].fill_(torch.nan)),
            "model.safetensors: model.layers.1.mlp.up_proj.weight holds NaN",
        ),
        (
            lambda f: edit_tensors(f, lambda t: t["model.norm.weight"][0].fill_(-torch.inf)),
            "model.norm.weight holds NaN or infinity",
        ),
    ],
)
def test_a_bad_source_is_named_before_any_work(source, out, fails_before_output, spoil, message):
    spoil(source)
    with pytest.raises(snugfit.InputError, match=message):
        snugfit.compress(source, out)


def test_a_missing_shard_and_an_index_that_leaves_the_folder_are_named(tmp_path, out, fails_before_output):
    source = make_model(tmp_path / "sharded", shard_size="200KB")
    index = json.loads((source / INDEX).read_text())
    shard = index["weight_map"]["model.norm.weight"]
    (source / shard).rename(tmp_path / shard)
    with pytest.raises(snugfit.InputError, match=f"{shard} is missing"):
        snugfit.compress(source, out)
    edit_json(source / INDEX, weight_map={"model.norm.weight": f"../{shard}"})
    with pytest.raises(snugfit.InputError, match="outside the model's folder"):
        snugfit.compress(source, out)


def test_a_config_saved_on_windows_reads_the_same(source):
    clean = Checkpoint(source).config
    path = source / "config.json"
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert Checkpoint(source).config == clean
