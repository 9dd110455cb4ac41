"""Every format on every tier, and plans split over GPUs."""

import math
import sys

import pytest
import torch

import snugfit
from snugfit.engine import model_runner
from snugfit.engine.sequence import Sequence
from snugfit.model import devices, placed, prefetch
from snugfit.weights import DenseWeight
from tests.helpers.device_maps import place_on
from tests.helpers.gpus import device_of, fake_gpus
from tests.helpers.routing import ids_without_router_ties, token_errors
from tests.helpers.tiny import FAMILIES, MOE_FAMILIES, make_model, random_ids, relative_error, stock, stock_logits
from tests.helpers.vision import TILES, ask, original_llava

IDS = random_ids(40)
SPREAD = {"embed_tokens": "cpu", "tower": "cuda:1", "lm_head": "cuda:0"}


@pytest.fixture(autouse=True)
def own_cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def held_weights(model):
    parts = model._engine.runner.model
    return [weight for block in parts.blocks for weight in placed._weights_of(block.module)]


def test_every_format_gives_the_same_logits_on_every_tier_and_stays_packed(case, monkeypatch):
    def run(**options):
        with snugfit.load(case["folder"], **options) as model:
            return model.logits(**case["inputs"]), held_weights(model), model.plan

    (fast, in_memory, plan), (exact, *_) = run(device="cpu"), run(device="cpu", dtype="float32")
    layers = len(plan.devices[0]["blocks"])
    place_on(monkeypatch, ["disk"] * layers, "disk")
    logits, on_disk, plan = run(device="cpu", disk=True)
    # On disk experts run one by one, and a last bit of difference may round an activation the other way.
    limit = 0.02 if case["folder"].name.startswith(("mixtral", "deepseek")) else 0
    assert relative_error(logits, fast) <= limit and plan.offloaded
    assert [(type(w), w.nbytes) for w in on_disk] == [(type(w), w.nbytes) for w in in_memory]
    for blocks in (["cuda:1"] * layers, ["disk", *["cuda:0"] * (layers - 1)]):
        place_on(monkeypatch, blocks, SPREAD)
        with fake_gpus(monkeypatch):
            assert relative_error(run(dtype="float32", disk=True)[0], exact) < 1e-5


def test_the_plan_counts_the_bytes_that_the_blocks_hold(case):
    model = snugfit.load(case["folder"], device="cpu")
    costs = model._engine.runner.device_map.costs
    planned = sum(costs.size(block, False).movable for block in costs.blocks)
    assert 0.99 < planned / sum(weight.nbytes for weight in held_weights(model)) < 1.06  # it counts biases too


@pytest.mark.parametrize("min_tokens", [1, math.inf])
@pytest.mark.parametrize("family", ["llama", "phi3", "gemma3_text", "deepseek_v2", "granitemoe"])
def test_offloaded_layers_give_one_answer_whether_fetched_or_computed_where_they_lie(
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
        assert {str(device_of(t)) for weight in held_weights(model) for t in weight.tensors} == {"cpu", "cuda:1"}
        assert not any(isinstance(weight, DenseWeight) for weight in held_weights(model))
        first, second = model.logits(ids), model.logits(ids)  # the weights have been away and back twice
        assert (
            model.generate(["a", "bc"], max_tokens=3, temperature=1, top_k=5, ignore_eos=True)[1].completion_tokens == 3
        )
    assert torch.equal(first, second) and gpus.used == {"cuda:0", "cuda:1"}
    errors = token_errors(first, expected)
    assert errors.median() < 0.03 and errors.max() < 0.05


@pytest.mark.parametrize("settings", [{}, TILES])
def test_an_image_gets_the_same_answer_on_the_second_gpu_and_across_two(tmp_path, image, monkeypatch, settings):
    source = original_llava(tmp_path / "llava", **settings)
    expected = snugfit.load(source, dtype="float32", device="cpu").chat(ask(image), max_tokens=6).token_ids
    with fake_gpus(monkeypatch) as gpus:
        assert (
            snugfit.load(source, dtype="float32", gpu_memory="0,8").chat(ask(image), max_tokens=6).token_ids == expected
        )
        assert gpus.used == {"cuda:1"}
        place_on(monkeypatch, ["cuda:0", "cuda:1"], {"embed_tokens": "cuda:0", "tower": "cuda:1", "lm_head": "cuda:1"})
        assert snugfit.load(source, dtype="float32").chat(ask(image), max_tokens=6).token_ids == expected


@pytest.mark.parametrize(
    "caller", ["<locals>.compute", "<lambda>", "_embed", "encode_images", "__call__", "Prefetcher.compute"]
)
def test_loading_fails_when_any_one_move_is_taken_out(tmp_path, monkeypatch, caller):
    """Blocks, angles, image features, pixels, the head, and fetched layers. So the warm-up also tries an image."""

    def moved_elsewhere(value, device, dtype):
        frame = sys._getframe(1)
        name = (frame.f_back if frame.f_code.co_name == "here" else frame).f_code.co_qualname
        return value if name.endswith(caller) else devices.to_device(value, device, dtype)

    source = original_llava(tmp_path / "llava")
    place_on(monkeypatch, ["cpu", "cuda:1"], SPREAD)
    for module in (model_runner, placed, prefetch):
        monkeypatch.setattr(module, "to_device", moved_elsewhere)
    with fake_gpus(monkeypatch), pytest.raises(RuntimeError, match="Expected all tensors to be on the same device"):
        snugfit.load(source, dtype="float32")


@pytest.mark.parametrize("family", ["mistral", "qwen2", "gemma2", "gemma3_text"])
def test_sliding_layers_reuse_their_pages_and_lose_nothing(tmp_path, family):
    folder = make_model(tmp_path, family, **FAMILIES[family] | {"sliding_window": 40})
    ids, judge = random_ids(1000), stock(folder)
    expected = judge(ids).logits
    for dtype, limit in (("float32", 1e-4), ("auto", 0.02)):
        model = snugfit.load(folder, dtype=dtype, device="cpu", max_num_seqs=2)
        assert min(block.cache.keys.shape[1] for block in model._engine.runner.model.blocks) == 2 * 19 < 2 * 32
        assert relative_error(model.logits(ids), expected) < limit
    sequences = [Sequence(ids[0, :length].tolist(), 50) for length in (590, 700)]
    snugfit.load(folder, dtype="float32", max_num_seqs=2)._engine.complete(sequences)
    for sequence in sequences:
        assert judge(torch.tensor([sequence.tokens])).logits[0, -51:-1].argmax(-1).tolist() == sequence.answer


@pytest.mark.parametrize("family", ["llama", "gemma2", "deepseek_v2"])
@pytest.mark.parametrize("kv_cache_dtype", ["auto", "FP8"])
def test_the_cache_takes_what_the_plan_says(tmp_path, family, kv_cache_dtype):
    folder = make_model(tmp_path, family, **(FAMILIES | MOE_FAMILIES)[family])
    model = snugfit.load(folder, device="cpu", kv_cache_dtype=kv_cache_dtype)
    caches = [block.cache for block in model._engine.runner.model.blocks]
    storages = {
        t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for c in caches for t in (c.keys, c.values)
    }
    assert sum(storages.values()) == model.plan.devices[0]["cache_bytes"]
    assert {cache.keys.itemsize for cache in caches} == {2 if kv_cache_dtype == "auto" else 1}
    ids = ids_without_router_ties(folder, 40, margin=0.4)
    errors = token_errors(model.logits(ids), stock_logits(folder, ids))
    limit = 0.01 if kv_cache_dtype == "auto" else 0.08
    assert errors.median() < limit and errors.max() < 1.5 * limit


@pytest.mark.parametrize(("flag", "bits", "limit"), [("--load-in-4bit", 4.5, 0.3), ("--load_in_8bit", 8.125, 0.03)])
def test_a_float_model_is_rounded_as_it_loads(llama, compressed, cli, flag, bits, limit):
    model = snugfit.load(llama, device="cpu", **{flag[2:].replace("-", "_"): True})
    weights = held_weights(model)
    assert 8 * sum(w.panels.nbytes for w in weights) / sum(math.prod(w.shape) for w in weights) == bits
    assert relative_error(model.logits(IDS), stock_logits(llama, IDS)) < limit
    assert "is not needed: the model is quantized already" in cli("run", compressed, "Hi", "--max-tokens", 1, flag).err


def test_a_budget_that_cannot_be_kept_is_refused_and_a_closed_model_says_so(llama, cli):
    refused = cli("run", llama, "Hi", "--cpu-memory", "100MiB", "--device", "cpu")
    assert refused.status == 1 and "These would fit" in refused.err and "--cpu-memory" in refused.err
    absent = cli("run", llama, "Hi", "--gpu-memory", ",".join("1" * 99))
    assert absent.status == 2 and "asks for a GPU that is not here" in absent.err
    with snugfit.load(llama) as model:
        assert model.plan.fits
    with pytest.raises(snugfit.InputError, match="closed"):
        model.generate("Hi")
