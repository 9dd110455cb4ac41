"""Matrices that are not an nn.Linear of the blocks: GPT-2's Conv1D, and those that stay in float."""

import pytest
import torch

import snugfit
from tests.helpers.tiny import QUICK, edit_tensors, make_model, random_ids, relative_error, stock_logits, tensors_of

pytestmark = pytest.mark.slow

IDS = random_ids(24)


def as_published(tensors):
    for name in list(tensors):
        tensors[name.removeprefix("transformer.")] = tensors.pop(name)
    tensors["h.0.attn.bias"] = torch.ones(1, 1, 64, 64).tril()


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    folder = make_model(tmp_path_factory.mktemp("gpt2"), "gpt2", max_position_embeddings=64)
    edit_tensors(folder, as_published)
    return folder


def test_conv1d_is_packed_and_planned_and_float_ones_are_written_as_they_were(gpt2, out, data):
    expected = stock_logits(gpt2, IDS)
    assert relative_error(snugfit.load(gpt2, dtype="float32").logits(IDS), expected) < 1e-4

    report = snugfit.compress(gpt2, out, scheme="W8A16", ignore=["h.0.attn.c_proj"], data=data, **QUICK)
    assert report.passed and sum(report.schemes.values()) == 7
    written = tensors_of(out)
    assert written["h.0.attn.c_proj.weight"].equal(tensors_of(gpt2)["h.0.attn.c_proj.weight"])
    assert written["h.0.attn.c_attn.weight_shape"].tolist() == [384, 128]
    assert relative_error(snugfit.load(out, dtype="float32").logits(IDS), expected) < 0.03

    assert relative_error(stock_logits(out, IDS), expected) > 0.3
    assert not snugfit.inspect(out).engines["transformers"]["ok"]
    snugfit.convert(out, out.with_name("floats"), format="bf16", allow_lossy=True, progress=False)
    assert relative_error(stock_logits(out.with_name("floats"), IDS), expected) < 0.03


def test_conv1d_is_planned_from_a_config_alone(gpt2, tmp_path):
    (tmp_path / "config.json").write_bytes((gpt2 / "config.json").read_bytes())
    sizes = [weights_bytes(tmp_path, scheme="W4A16"), weights_bytes(gpt2, scheme="W4A16"), weights_bytes(gpt2)]
    assert sizes[0] == sizes[1] < 0.6 * sizes[2]


def weights_bytes(folder, **options):
    return snugfit.plan(folder, **options).to_dict()["ranks"][0][0]["weights_bytes"]


def test_experts_that_stay_in_float_are_named_once_and_planned_so(tmp_path, out, caplog):
    source = make_model(tmp_path / "source", "jetmoe", kv_channels=32, num_local_experts=4)
    snugfit.compress(source, out, algorithm="rtn", progress=False)
    sizes = {name: tensor.numel() for name, tensor in tensors_of(source).items()}
    share = sum(size for name, size in sizes.items() if name.endswith("put_linear.weight")) / sum(sizes.values())
    (note,) = [message for message in caplog.messages if "of the parameters stay in float" in message]
    assert note.startswith(f"{share:.0%}") and "mlp.input_linear" in note
    assert weights_bytes(source, scheme="W4A16") == weights_bytes(out)


def test_a_usual_model_has_no_such_note(llama, out, caplog):
    snugfit.compress(llama, out, algorithm="rtn", ignore=["down_proj"], dry_run=True, progress=False)
    assert "of the parameters" not in caplog.text
