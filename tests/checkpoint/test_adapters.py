"""Finding an adapter's base, and refusing by name what would give a wrong result."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import snugfit
from snugfit.architectures.meta_model import MetaModel
from snugfit.checkpoint.reader import Checkpoint
from tests.helpers.adapters import IDS, make_adapter, peft_logits
from tests.helpers.hub import NAME
from tests.helpers.tiny import edit_json, relative_error

LAYER = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def saved(llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    make_adapter(llama, folder)
    return folder


@pytest.fixture
def adapter(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "adapter")


def edit_weights(adapter, changes):
    path = adapter / "adapter_model.safetensors"
    tensors = load_file(path) | changes
    save_file({name: tensor.clone() for name, tensor in tensors.items() if tensor is not None}, path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type is 'IA3'"),
        ({"task_type": "SEQ_CLS"}, "SEQ_CLS"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa_niter_4"),
        ({"alora_invocation_tokens": [5]}, "alora_invocation_tokens"),
        ({"layer_replication": [[0, 2]]}, "layer_replication"),
        ({"use_next_years_idea": True}, "use_next_years_idea"),
        ({"use_dora": True}, "has no lora_magnitude_vector"),
        ({"r": 8}, "the rank 8, and its tensors have 4"),
        ({"lora_alpha": "8"}, "lora_alpha cannot be '8'"),
        ({"alpha_pattern": {"(q": 2}}, "no regular expression"),
        ({"alpha_pattern": {"((q{999}){999}){999}": 2}}, "too large"),
        ({"alpha_pattern": {r"(\w|\w\w|[\w.]|[\w.]+)*\d{9}(?=\1)": 2}}, "too long to match"),
        ({"base_model_name_or_path": "/gone/base"}, "'/gone/base'.*--base-model"),
        ({"base_model_name_or_path": None}, "--base-model"),
    ],
)
def test_an_option_that_is_not_applied_is_named(adapter, monkeypatch, options, message):
    monkeypatch.setattr("snugfit.checkpoint.adapters.patterns._MAX_SECONDS", 0.05)
    edit_json(adapter / "adapter_config.json", **options)
    with pytest.raises(snugfit.InputError, match=message):
        MetaModel(Checkpoint(adapter))


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"base_model.model.score.weight": torch.zeros(2, 128)}, "score.weight is for no parameter"),
        ({f"{LAYER}.lora_E": torch.zeros(4, 1)}, "lora_E is for no parameter"),
        ({f"{LAYER}.lora_magnitude_vector": torch.ones(128)}, "lora_magnitude_vector is not supported"),
        ({f"{LAYER}.lora_B.weight": None}, "needs the two matrices"),
        ({f"{LAYER}.lora_A.weight": torch.zeros(4, 64)}, r"has shape \[4, 64\].*\[4, 128\]"),
        ({f"{LAYER}.lora_A.weight": torch.full((4, 128), torch.nan)}, "NaN or infinity for .*q_proj"),
        ({"base_model.model.lm_head.weight": torch.zeros(270, 128)}, "resizes only one"),
    ],
)
def test_a_tensor_that_is_not_applied_is_named(adapter, tensors, message):
    edit_weights(adapter, tensors)
    with pytest.raises(snugfit.InputError, match=message):
        snugfit.load(adapter)


def test_a_base_that_is_an_adapter_is_refused(adapter, saved):
    with pytest.raises(snugfit.InputError, match="has an adapter itself"):
        snugfit.load(adapter, base_model=saved)
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=str(adapter))
    with pytest.raises(snugfit.InputError, match="has an adapter itself"):
        snugfit.load(adapter)


def test_a_link_does_not_bring_a_private_file_into_the_model(adapter, tmp_path):
    (tmp_path / "private").write_text("secret")
    (adapter / "chat_template.jinja").symlink_to(tmp_path / "private")
    with pytest.raises(snugfit.InputError, match="outside the model's folder"):
        Checkpoint(adapter)


def test_the_base_may_be_on_the_hub(hub, adapter, llama, saved):
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=NAME)
    assert snugfit.plan(adapter).fits
    assert snugfit.inspect(adapter).parameters == snugfit.inspect(llama).parameters
    assert "model.safetensors" not in hub.sent
    with snugfit.load(adapter, dtype="float32") as model:
        assert relative_error(model.logits(IDS), peft_logits(llama, saved)) < 1e-5


def test_an_adapter_on_the_hub_cannot_name_a_folder_of_this_machine(hub, saved, llama):
    hub.files = {path.name: path.read_bytes() for path in saved.iterdir()}
    for command in (snugfit.inspect, snugfit.plan, snugfit.load):
        with pytest.raises(snugfit.InputError, match="which is not a Hugging Face name"):
            command(NAME)
    assert snugfit.plan(NAME, base_model=llama).fits
    with snugfit.load(NAME, base_model=llama, dtype="float32") as model:
        assert relative_error(model.logits(IDS), peft_logits(llama, saved)) < 1e-5
