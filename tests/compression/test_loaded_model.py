"""`compress` on a model in memory, judged by what it makes of the folder that transformers or PEFT saves."""

import copy
import json
import shutil

import peft
import pytest
import torch
import transformers
from huggingface_hub import ModelCard

import snugfit
from snugfit.compression.given_model import on_disk
from snugfit.model.loaded.model import LoadedModel
from tests.helpers.tiny import MOE_FAMILIES, QUICK, make_model, random_ids, stock, stock_logits, tensors_of

RTN = {"scheme": "W8A16", "algorithm": "rtn", "progress": False}


def load(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def state_of(model):
    tensors = {
        name: (value.dtype, value.data_ptr(), value.float().sum().item()) for name, value in model.state_dict().items()
    }
    modes = [module.training for module in model.modules()]
    gradients = [parameter.requires_grad for parameter in model.parameters()]
    return tensors, modes, gradients, model.config.to_dict()


def assert_same_tensors(ours, theirs):
    ours = tensors_of(ours)
    theirs = tensors_of(theirs)
    assert ours.keys() == theirs.keys()
    assert all(torch.equal(ours[name], theirs[name]) for name in theirs)


def with_adapter(model, **options):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"], init_lora_weights=False, **options)
    return peft.get_peft_model(model, config)


def test_a_loaded_model_and_a_generator_give_what_their_files_give(source, data, tmp_path):
    (source / "README.md").write_text("---\nlicense: mit\n---\n")
    (source / "LICENSE").write_text("Free.")
    snugfit.compress(source, tmp_path / "from-files", data=data, **QUICK)
    model = load(source).train()
    before = state_of(model)
    texts = (json.loads(line)["text"] for line in data.read_text().splitlines())
    out = tmp_path / "out"
    assert snugfit.compress(model, out, data=texts, **QUICK).passed

    assert_same_tensors(out, tmp_path / "from-files")
    assert state_of(model) == before
    assert sorted(path.name for path in tmp_path.iterdir()) == ["from-files", "out", "source"]
    card = ModelCard.load(out / "README.md")
    assert card.data.license == "mit" and (out / "LICENSE").exists()
    assert "snugfit.compress(model, 'OUT', data=data, samples=8, seq_len=48)" in card.text
    assert all(str(tmp_path).encode() not in path.read_bytes() for path in out.iterdir())


@pytest.mark.parametrize("family", ["mixtral", "granitemoe", "gemma3"])
def test_the_copy_is_what_save_pretrained_writes(tmp_path, out, family):
    folder = make_model(tmp_path / "model", family, tie_word_embeddings=True, **MOE_FAMILIES.get(family, {}))
    with on_disk(LoadedModel(torch.compile(load(folder)), None, None), out, overwrite=False) as written:
        assert_same_tensors(written, folder)
        ids = random_ids(12)
        assert torch.equal(stock_logits(written, ids), stock_logits(folder, ids))


def test_weights_that_are_offloaded_to_disk_are_written(llama, tmp_path, out):
    device_map = {"model.embed_tokens": "cpu", "model.layers": "disk", "model.norm": "cpu", "lm_head": "cpu"}
    model = load(llama, device_map=device_map | {"model.rotary_emb": "cpu"}, offload_folder=tmp_path / "offload")
    with on_disk(LoadedModel(model, None, None), out, overwrite=False) as written:
        assert_same_tensors(written, llama)


def test_added_tokens_need_their_tokenizer_which_is_saved_without_its_last_truncation(llama, out):
    model = load(llama)
    tokenizer = transformers.AutoTokenizer.from_pretrained(llama)
    tokenizer.add_tokens(["<new>"])
    tokenizer.chat_template += "!"
    tokenizer("a long text", truncation=True, max_length=3)
    model.resize_token_embeddings(272, mean_resizing=False)
    with pytest.raises(snugfit.InputError, match=r"272 tokens.*Pass tokenizer="):
        snugfit.compress(model, out, **RTN)
    assert snugfit.compress(model, out, tokenizer=tokenizer, **RTN).passed
    saved = transformers.AutoTokenizer.from_pretrained(out)
    assert saved.encode("<new>") == tokenizer.encode("<new>") and saved.chat_template == tokenizer.chat_template
    assert json.loads((out / "tokenizer.json").read_text())["truncation"] is None


def test_a_processor_is_saved_for_a_model_that_takes_images(shared, out):
    folder = shared / "checkpoints/llava-bf16"
    processor = transformers.AutoProcessor.from_pretrained(folder)
    processor.image_processor.image_mean = [0.25, 0.25, 0.25]
    assert snugfit.compress(stock(folder), out, processor=processor, **RTN).passed
    assert list(transformers.AutoProcessor.from_pretrained(out).image_processor.image_mean) == [0.25, 0.25, 0.25]


@torch.no_grad()
def test_a_peft_model_is_merged_in_the_output_and_not_in_memory(llama, out):
    model = with_adapter(load(llama, dtype=torch.float32), modules_to_save=["lm_head"])
    model.get_output_embeddings().modules_to_save["default"].weight.mul_(1.5)
    before = state_of(model)
    assert snugfit.compress(model, out, **RTN).passed
    assert state_of(model) == before and not (out / "adapter_config.json").exists()
    assert "with an adapter that is now merged" in (out / "README.md").read_text()

    ids = random_ids(12)
    expected = model(ids).logits
    assert (stock_logits(out, ids) - expected).norm() < 0.05 * (stock_logits(llama, ids) - expected).norm()


@pytest.mark.parametrize("change", ["merge_adapter", "disable_adapter_layers"])
@torch.no_grad()
def test_an_adapter_that_is_merged_or_disabled_is_not_added(llama, out, change):
    model = with_adapter(load(llama, dtype=torch.float32), modules_to_save=["lm_head"])
    model.get_output_embeddings().modules_to_save["default"].weight.mul_(1.5)
    getattr(model.base_model, change)()
    ids = random_ids(12)
    with on_disk(LoadedModel(model, None, None), out, overwrite=False) as written:
        torch.testing.assert_close(stock_logits(written, ids), model(ids).logits, atol=1e-4, rtol=0)


def test_a_failure_leaves_the_model_as_it_was_and_nothing_on_disk(llama, tmp_path, out):
    def failing_data():
        yield "a text"
        raise ConnectionError("the caller's own")

    model = load(llama).train()
    before = state_of(model)
    left_by_a_killed_run = tmp_path / ".out.source-0.partial"
    (left_by_a_killed_run / "model/base").mkdir(parents=True)
    (left_by_a_killed_run / "lock").touch()
    with pytest.raises(ConnectionError, match="the caller's own"):
        snugfit.compress(model, out, data=failing_data(), **QUICK)
    assert state_of(model) == before and not list(tmp_path.iterdir())


def test_a_dry_run_and_fit_write_no_weights(llama, tmp_path, out, monkeypatch):
    monkeypatch.setattr(LoadedModel, "write", lambda *_: pytest.fail("the weights were written"))
    estimate = snugfit.compress(load(llama), out, dry_run=True, fit=True, cpu_memory=4, **QUICK)
    assert estimate.bytes == snugfit.compress(llama, out, dry_run=True, fit=True, cpu_memory=4, **QUICK).bytes
    assert not list(tmp_path.iterdir())


def test_what_cannot_be_taken_is_refused_by_name(source, out):
    model = load(source)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    two_adapters = with_adapter(copy.deepcopy(model))
    two_adapters.add_adapter("second", two_adapters.peft_config["default"])
    two_adapters.base_model.set_adapter(["default", "second"])
    rescaled = with_adapter(copy.deepcopy(model))
    rescaled.get_base_model().model.layers[0].self_attn.q_proj.set_scale("default", 0.5)
    damaged = copy.deepcopy(model)
    damaged.model.norm.weight.data = torch.full((128,), torch.nan)
    prompt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    cases = [
        (torch.nn.Linear(2, 2), {}, "model is a Linear"),
        (source, {"tokenizer": tokenizer}, "go with a loaded model"),
        (model, {"tokenizer": "owner/name"}, "tokenizer is a str"),
        (model, {"revision": "main"}, "not with a loaded model"),
        (copy.deepcopy(model).to("meta"), {}, "on the meta device"),
        (damaged, {}, "^the loaded model: model.norm.weight holds NaN"),
        (rescaled, {}, "scale was changed"),
        (two_adapters, {}, "default, second are all active"),
        (peft.get_peft_model(copy.deepcopy(model), prompt), {}, "learns a prompt"),
    ]
    for given, options, message in cases:
        with pytest.raises(snugfit.InputError, match=message):
            snugfit.compress(given, out, **options, **RTN)
    with pytest.raises(snugfit.InputError, match="is the source model's folder"):
        snugfit.compress(model, source, overwrite=True, **RTN)
    shutil.rmtree(source)
    with pytest.raises(snugfit.InputError, match="tokenizer was not found"):
        snugfit.compress(model, out, **RTN)
