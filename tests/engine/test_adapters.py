"""Several adapters over one base, in one batch. PEFT, with one adapter at a time, is the judge."""

from types import SimpleNamespace

import pytest
import torch

import snugfit
from snugfit.engine.sequence import Sequence
from snugfit.model.adapters.layers import AdaptedLinear
from tests.engine.test_overlap import on_gpu
from tests.helpers import vision_families
from tests.helpers.adapters import IDS, logits_of, make_adapter
from tests.helpers.device_maps import offload_experts, place_on
from tests.helpers.gpus import fake_gpus
from tests.helpers.layer_kinds import make_kind
from tests.helpers.tiny import MOE_FAMILIES, QUICK, make_model, random_ids, relative_error, stock

PROMPT = random_ids(40)[0].tolist()
OPTIONS = {"dtype": "float32", "max_model_len": 256}
ADAPTERS = {
    "tables": {"r": 2, "target_modules": ["embed_tokens", "lm_head", "o_proj"]},
    "saved": {"target_modules": ["v_proj"], "modules_to_save": ["norm", "down_proj", "embed_tokens", "lm_head"]},
    "dora": {"use_dora": True, "bias": "lora_only", "trainable_token_indices": PROMPT[:2]},
}


def family_of(base, adapters):
    """The base, its adapters' folders, and PEFT's model for each, in the order of their slots."""
    paths = {name: base.parent / name for name in adapters}
    models = [make_adapter(base, paths[name], seed=seed, **adapters[name]) for seed, name in enumerate(adapters)]
    return SimpleNamespace(base=base, paths=paths, models=[stock(base), *models])


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    return family_of(make_model(tmp_path_factory.mktemp("lora") / "base", attention_bias=True), ADAPTERS)


def assert_batch_matches_peft(model, family, prompt=PROMPT):
    """All have the same prompt, and each must find only its own in the prefix cache."""
    slots = list(reversed(range(len(family.models))))
    first = [Sequence(prompt, 4, adapter=slot) for slot in slots]
    model._engine.complete(first[:1])
    model._engine.complete(first[1:])
    again = [Sequence(prompt, 4, adapter=slot) for slot in slots]
    model._engine.complete(again)
    logits = {slot: [] for slot in slots}
    scored = [Sequence(prompt, 0, adapter=slot) for slot in slots]
    for sequence in scored:
        sequence.on_prompt_logits = lambda _, rows, slot=sequence.adapter: logits[slot].append(rows.cpu().clone())
    model._engine.complete(scored)
    for fresh, cached in zip(first, again, strict=True):
        expected = logits_of(family.models[fresh.adapter], torch.tensor([fresh.tokens]))[0]
        assert relative_error(torch.cat(logits[fresh.adapter]), expected[: len(prompt)]) < 1e-4
        assert fresh.answer == cached.answer == expected[len(prompt) - 1 : -1].argmax(-1).tolist()
        assert fresh.num_cached_tokens == 0 < cached.num_cached_tokens


def test_adapters_share_a_pass_and_never_a_cached_prefix(family, monkeypatch):
    with snugfit.load(family.base, lora_modules=family.paths, **OPTIONS) as model:
        assert [sentence for sentence in model.plan.slow_paths if "passes of its own" in sentence] == [
            "The adapter saved takes passes of its own: it replaces lm_head.weight."
        ]
        assert_batch_matches_peft(model, family)

        passes = []
        stage = model._engine.runner.stage
        run = stage.run
        monkeypatch.setattr(stage, "run", lambda batch, *rest: passes.append(len(batch)) or run(batch, *rest))
        model.generate(["a", "b", "c", "d"], adapter=["dora", "saved", None, "tables"], max_tokens=1)
        assert passes == [3, 1]

        ids = torch.tensor([PROMPT])
        assert relative_error(model.logits(ids, adapter="dora"), logits_of(family.models[3], ids)) < 1e-4
        with pytest.raises(snugfit.InputError, match=r"no adapter 'other'\. lora_modules gave tables, saved, dora"):
            model.generate("a", adapter="other")


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [{"tensor_parallel_size": 2}, {"pipeline_parallel_size": 2}])
def test_over_several_ranks(family, in_threads, sizes):
    with snugfit.load(family.base, lora_modules=family.paths, **OPTIONS, **sizes) as model:
        assert_batch_matches_peft(model, family)


@pytest.mark.slow
def test_a_worker_opens_a_model_that_is_an_adapter(family, in_threads):
    ids = torch.tensor([PROMPT])
    with snugfit.load(family.paths["dora"], tensor_parallel_size=2, **OPTIONS) as model:
        assert relative_error(model.logits(ids), logits_of(family.models[3], ids)) < 1e-4


@pytest.mark.slow
def test_a_cuda_graph_takes_any_mix_of_adapters(family, monkeypatch):
    with on_gpu(monkeypatch, family.base, lora_modules=family.paths) as (gpus, model):
        gpus.log.clear()
        sequences = [Sequence(PROMPT[:5], 6, adapter=slot) for slot in (3, 0, 1)]
        model._engine.complete(sequences)
        assert gpus.log.count("replay") == 5
        apart = Sequence(PROMPT[:5], 6, adapter=2)
        model._engine.complete([apart])
        assert gpus.log.count("replay") == 5
    for sequence in [*sequences, apart]:
        expected = logits_of(family.models[sequence.adapter], torch.tensor([sequence.tokens]))
        assert sequence.answer == expected[0, 4:-1].argmax(-1).tolist()


@pytest.mark.slow
def test_with_offload_and_a_draft_model(family, monkeypatch, tmp_path):
    place_on(monkeypatch, ["disk", "cuda:1"], "cuda:0")
    options = OPTIONS | {"disk": True, "disk_cache_dir": tmp_path, "draft_model": family.paths["dora"]}
    with fake_gpus(monkeypatch), snugfit.load(family.base, lora_modules=family.paths, **options) as model:
        model._engine.runner.model.prefetcher.min_tokens = 30
        assert_batch_matches_peft(model, family)


def test_recurrent_snapshots_are_not_shared(tmp_path):
    family = family_of(make_kind(tmp_path / "base", "gated delta net"), {"a": {}, "b": {"r": 2}})
    with snugfit.load(family.base, lora_modules=family.paths, **OPTIONS) as model:
        assert_batch_matches_peft(model, family, PROMPT * 2)


@pytest.mark.slow
def test_mla_and_offloaded_experts(tmp_path, monkeypatch):
    base = make_model(tmp_path / "base", "deepseek_v3", **MOE_FAMILIES["deepseek_v3"])
    family = family_of(base, {"experts": {}, "mla": {"target_modules": ["kv_b_proj"]}})
    offload_experts(monkeypatch, 2, "cpu")
    with fake_gpus(monkeypatch), snugfit.load(base, lora_modules=family.paths, **OPTIONS) as model:
        assert_batch_matches_peft(model, family)


@pytest.mark.slow
def test_the_vision_encoder_takes_the_requests_adapter(tmp_path):
    (tmp_path / "base").mkdir()
    base, processor = vision_families.gemma3(tmp_path / "base")
    chat = vision_families.CHATS[0]
    plain = vision_families.stock_answer(base, processor, chat)
    adapted = vision_families.stock_answer(make_adapter(None, tmp_path / "lora", base), processor, chat)
    assert plain.tokens != adapted.tokens
    with snugfit.load(tmp_path / "base", lora_modules={"a": tmp_path / "lora"}, dtype="float32") as model:
        assert relative_error(model.logits(**adapted.inputs, adapter="a")[0], adapted.logits) < 1e-4
        for name, expected in {"a": adapted, None: plain}.items():
            assert model.chat(chat, adapter=name, max_tokens=6, ignore_eos=True).token_ids == expected.tokens


def test_the_plan_counts_what_the_adapters_hold(llama, tmp_path):
    make_adapter(llama, tmp_path / "a", r=32)
    adapters = {"a": tmp_path / "a", "b": tmp_path / "a"}

    def planned(model, **options):
        return snugfit.plan(model, **options).devices[0]["weights_bytes"]

    with snugfit.load(llama, lora_modules=adapters) as model:
        blocks = model._engine.runner.model.blocks
        layers = [layer for block in blocks for layer in block.module.modules() if isinstance(layer, AdaptedLinear)]
        held = sum(layer.stack.down.nbytes + layer.stack.up.nbytes for layer in layers)
        assert model.plan.devices[0]["weights_bytes"] == planned(llama) + held
    assert planned(llama, lora_modules=adapters) == planned(llama) + held
    assert planned(tmp_path / "a") == planned(llama) + held / 2
    assert planned(tmp_path / "a", scheme="W4A16") == planned(llama, scheme="W4A16")


def test_what_cannot_be_served_beside_others_is_named(llama, tmp_path):
    model = stock(llama)
    model.resize_token_embeddings(270, mean_resizing=False)
    make_adapter(llama, tmp_path / "larger", model)
    with pytest.raises(snugfit.InputError, match="The adapter a has a vocabulary of 270 tokens"):
        snugfit.load(llama, lora_modules=[f"a={tmp_path / 'larger'}"])
    with pytest.raises(snugfit.InputError, match="MODEL is an adapter"):
        snugfit.load(tmp_path / "larger", lora_modules={"a": tmp_path / "larger"})
    with pytest.raises(snugfit.InputError, match="is not a PEFT adapter"):
        snugfit.load(llama, lora_modules={"a": llama})


def test_an_adapter_of_the_original_is_refused_over_a_smoothed_base(llama, tmp_path, data):
    adapter = tmp_path / "adapter"
    make_adapter(llama, adapter)
    smoothed = tmp_path / "smoothed.gguf"
    snugfit.compress(llama, smoothed, data=data, **QUICK)
    snugfit.convert(smoothed, tmp_path / "floats", format="bf16", allow_lossy=True, progress=False)
    for base in (smoothed, tmp_path / "floats"):
        with pytest.raises(snugfit.InputError, match="was smoothed"):
            snugfit.load(adapter, base_model=base)
    trained_on_it = make_adapter(tmp_path / "floats", tmp_path / "own")
    with snugfit.load(tmp_path / "own", **OPTIONS) as model:
        assert relative_error(model.logits(IDS), logits_of(trained_on_it)) < 1e-4
