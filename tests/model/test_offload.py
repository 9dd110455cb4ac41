"""Every format on every device, and plans split over GPUs."""

import math
import sys

import pytest
import torch

import snugfit
from snugfit.engine.sequence import Sequence
from snugfit.model import blocks, devices, forward_context, placed, prefetch, stage, vision
from snugfit.weights import DenseWeight
from tests.helpers.device_maps import place_on
from tests.helpers.gpus import device_of, fake_gpus
from tests.helpers.routing import ids_without_router_ties, token_errors
from tests.helpers.tiny import FAMILIES, MOE_FAMILIES, make_model, random_ids, relative_error, stock, stock_logits
from tests.helpers.vision import TILES, ask, original_llava

IDS = random_ids(40)
SPREAD = {"embed_tokens": "cpu", "tower": "cuda:1", "lm_head": "cuda:0"}


@pytest.fixture(autouse=True)
def temporary_cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def held_weights(model):
    return [weight for block in model._engine.runner.model.blocks for weight in placed._weights_of(block.module)]


@pytest.mark.slow
def test_every_format_gives_the_same_logits_on_every_device_and_stays_packed(case, monkeypatch):
    def run(**options):
        with snugfit.load(case["folder"], **options) as model:
            return model.logits(**case["inputs"]), held_weights(model), model.plan

    fast, in_memory, plan = run(device="cpu")
    exact, _, _ = run(device="cpu", dtype="float32")
    num_layers = len(plan.devices[0]["blocks"])

    place_on(monkeypatch, ["disk"] * num_layers, "disk")
    logits, on_disk, plan = run(device="cpu", disk=True)
    # On disk experts run one by one, and a last bit of difference may round an activation the other way.
    limit = 0.02 if case["folder"].name.startswith(("mixtral", "deepseek")) else 0
    assert relative_error(logits, fast) <= limit
    assert plan.offloaded
    assert [type(weight) for weight in on_disk] == [type(weight) for weight in in_memory]
    assert [weight.nbytes for weight in on_disk] == [weight.nbytes for weight in in_memory]

    all_on_second_gpu = ["cuda:1"] * num_layers
    first_on_disk = ["disk"] + ["cuda:0"] * (num_layers - 1)
    for block_devices in (all_on_second_gpu, first_on_disk):
        place_on(monkeypatch, block_devices, SPREAD)
        with fake_gpus(monkeypatch):
            logits, _, _ = run(dtype="float32", disk=True)
            assert relative_error(logits, exact) < 1e-5


@pytest.mark.slow
def test_the_plan_counts_the_bytes_that_the_blocks_hold(case):
    model = snugfit.load(case["folder"], device="cpu")
    costs = model._engine.runner.device_map.costs
    planned = sum(costs.size(block, False).movable for block in costs.blocks)
    held = sum(weight.nbytes for weight in held_weights(model))
    assert 0.99 < planned / held < 1.06  # the plan counts biases too


@pytest.mark.slow
@pytest.mark.parametrize("min_tokens", [1, math.inf])
@pytest.mark.parametrize("family", ["llama", "phi3", "gemma3_text", "deepseek_v2", "granitemoe"])
def test_offloaded_layers_give_one_answer_whether_prefetched_or_computed_where_they_lie(
    tmp_path, out, monkeypatch, family, min_tokens
):
    source = make_model(tmp_path / "source", family, **(FAMILIES | MOE_FAMILIES)[family])
    snugfit.compress(source, out, algorithm="rtn", group_size=32, progress=False)
    ids = ids_without_router_ties(out, 40, margin=0.15)
    expected = snugfit.load(out, dtype="float32", device="cpu").logits(ids)
    place_on(monkeypatch, ["cpu", "cuda:1"], SPREAD)
    with fake_gpus(monkeypatch) as gpus:
        model = snugfit.load(out)
        model._engine.runner.model.prefetcher.min_tokens = min_tokens
        tensors = [tensor for weight in held_weights(model) for tensor in weight.tensors]
        assert {str(device_of(tensor)) for tensor in tensors} == {"cpu", "cuda:1"}
        assert not any(isinstance(weight, DenseWeight) for weight in held_weights(model))
        first = model.logits(ids)
        second = model.logits(ids)  # the weights have now been to the GPU twice
        answers = model.generate(["a", "bc"], max_tokens=3, temperature=1, top_k=5, ignore_eos=True)
        assert answers[1].completion_tokens == 3
    assert torch.equal(first, second)
    assert gpus.used == {"cuda:0", "cuda:1"}
    errors = token_errors(first, expected)
    assert errors.median() < 0.03
    assert errors.max() < 0.05


@pytest.mark.slow
@pytest.mark.parametrize("config", [{}, TILES])
def test_an_image_gets_the_same_answer_on_the_second_gpu_and_across_two(tmp_path, image, monkeypatch, config):
    source = original_llava(tmp_path / "llava", **config)

    def answer(**options):
        model = snugfit.load(source, dtype="float32", **options)
        return model.chat(ask(image), max_tokens=6).token_ids

    expected = answer(device="cpu")
    with fake_gpus(monkeypatch) as gpus:
        assert answer(gpu_memory="0,8") == expected
        assert gpus.used == {"cuda:1"}
        place_on(monkeypatch, ["cuda:0", "cuda:1"], {"embed_tokens": "cuda:0", "tower": "cuda:1", "lm_head": "cuda:1"})
        assert answer() == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    "caller",
    [
        pytest.param("PlacedBlock.on_device.<locals>.move", id="hidden states"),
        pytest.param("ForwardContext.moved", id="RoPE cos and sin"),
        pytest.param("Stage._add_images", id="image features"),
        pytest.param("ImageEncoder.encode", id="pixels"),
        pytest.param("Stage._run_block", id="the head's input"),
        pytest.param("Prefetcher.compute", id="a prefetched layer's input"),
    ],
)
def test_loading_fails_when_any_one_move_is_taken_out(tmp_path, monkeypatch, caller):
    """The warm-up must cross between devices in every way that a request can, with an image too."""

    def to_device_except_in_caller(value, device, dtype):
        if sys._getframe(1).f_code.co_qualname == caller:
            return value
        return devices.to_device(value, device, dtype)

    source = original_llava(tmp_path / "llava")
    place_on(monkeypatch, ["cpu", "cuda:1"], SPREAD)
    for module in (blocks, forward_context, prefetch, stage, vision):
        monkeypatch.setattr(module, "to_device", to_device_except_in_caller)
    with fake_gpus(monkeypatch), pytest.raises(RuntimeError, match="Expected all tensors to be on the same device"):
        snugfit.load(source, dtype="float32")


@pytest.mark.slow
@pytest.mark.parametrize("family", ["mistral", "qwen2", "gemma2", "gemma3_text"])
def test_sliding_layers_reuse_their_pages_and_lose_nothing(tmp_path, family):
    folder = make_model(tmp_path, family, **FAMILIES[family] | {"sliding_window": 40})
    ids = random_ids(1000)
    reference = stock(folder)
    expected = reference(ids).logits
    for dtype, limit in (("float32", 1e-4), ("auto", 0.02)):
        model = snugfit.load(folder, dtype=dtype, device="cpu", max_num_seqs=2)
        page_counts = [block.attentions[0].cache.keys.shape[1] for block in model._engine.runner.model.blocks]
        snapshot_pages = 2 * model._engine.scheduler.snapshots.num_slots
        assert min(page_counts) - snapshot_pages == 2 * 19 < 2 * 32
        assert relative_error(model.logits(ids), expected) < limit
    sequences = [Sequence(ids[0, :length].tolist(), max_tokens=50) for length in (590, 700)]
    snugfit.load(folder, dtype="float32", max_num_seqs=2)._engine.complete(sequences)
    for sequence in sequences:
        logits = reference(torch.tensor([sequence.tokens])).logits
        assert logits[0, -51:-1].argmax(-1).tolist() == sequence.answer


@pytest.mark.parametrize("family", ["llama", "gemma2", "deepseek_v2"])
@pytest.mark.parametrize("kv_cache_dtype", ["auto", "FP8"])
def test_the_kv_cache_takes_what_the_plan_says(tmp_path, family, kv_cache_dtype):
    folder = make_model(tmp_path, family, **(FAMILIES | MOE_FAMILIES)[family])
    model = snugfit.load(folder, device="cpu", kv_cache_dtype=kv_cache_dtype)
    caches = [block.attentions[0].cache for block in model._engine.runner.model.blocks]
    storage_bytes = {}  # by address, since MLA's values are a view of its keys
    for cache in caches:
        for tensor in (cache.keys, cache.values):
            storage = tensor.untyped_storage()
            storage_bytes[storage.data_ptr()] = storage.nbytes()
    assert sum(storage_bytes.values()) == model.plan.devices[0]["cache_bytes"]
    assert {cache.keys.itemsize for cache in caches} == {2 if kv_cache_dtype == "auto" else 1}
    ids = ids_without_router_ties(folder, 40, margin=0.4)
    errors = token_errors(model.logits(ids), stock_logits(folder, ids))
    limit = 0.01 if kv_cache_dtype == "auto" else 0.08
    assert errors.median() < limit
    assert errors.max() < 1.5 * limit


@pytest.mark.parametrize(("flag", "bits", "limit"), [("--load-in-4bit", 4.5, 0.3), ("--load_in_8bit", 8.125, 0.03)])
def test_a_float_model_is_rounded_as_it_loads(llama, compressed, cli, flag, bits, limit):
    keyword = flag.removeprefix("--").replace("-", "_")
    model = snugfit.load(llama, device="cpu", **{keyword: True})
    weights = held_weights(model)
    num_bytes = sum(weight.panels.nbytes for weight in weights)
    num_parameters = sum(math.prod(weight.shape) for weight in weights)
    assert 8 * num_bytes / num_parameters == bits
    assert relative_error(model.logits(IDS), stock_logits(llama, IDS)) < limit
    assert "is not needed: the model is quantized already" in cli("run", compressed, "Hi", "--max-tokens", 1, flag).err


def test_a_budget_that_cannot_be_kept_is_refused_and_a_closed_model_says_so(llama, cli):
    refused = cli("run", llama, "Hi", "--cpu-memory", "100MiB", "--device", "cpu")
    assert refused.status == 1
    assert "These would fit" in refused.err
    assert "--cpu-memory" in refused.err
    absent = cli("run", llama, "Hi", "--gpu-memory", ",".join("1" * 99))
    assert absent.status == 2
    assert "asks for a GPU that is not here" in absent.err
    with snugfit.load(llama) as model:
        assert model.plan.fits
    with pytest.raises(snugfit.InputError, match="closed"):
        model.generate("Hi")
