"""The plan for each kind of layer, beside published figures and what a loaded model holds."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.profiler import ProfilerActivity, profile

import snugfit
from snugfit.architectures import experts
from snugfit.architectures.meta_model import MetaModel
from snugfit.checkpoint.reader import Checkpoint
from snugfit.model.snapshots import SnapshotCopy
from snugfit.planner.counting import built_inventory, inventory_of
from snugfit.planner.scratch import step_scratch
from tests.helpers.device_maps import place_on
from tests.helpers.layer_kinds import LAYER_KINDS, make_kind
from tests.helpers.tiny import make_model

CONFIGS = Path(__file__).parent / "configs"
CONTEXT = 8192
BF16 = 2
FLOAT32 = 4


def total(plan, key):
    return sum(device[f"{key}_bytes"] for device in plan.devices)


def plan_published(name):
    return snugfit.plan(CONFIGS / name, gpu_memory=80, cpu_memory=0, max_model_len=CONTEXT, max_num_batched_tokens=512)


def ring(window, image_tokens=0):
    """The tokens that a sliding-window layer keeps: its window, a step and a spare page, in whole pages."""
    return -(-(window + 512 + image_tokens) // 32) * 32 + 32


@pytest.mark.slow
def test_qwen3_5_35b_has_pages_in_ten_blocks_and_state_in_thirty():
    plan = plan_published("Qwen3.5-35B-A3B")
    assert plan.fits
    assert plan.parameters == 35_107_181_936  # as published, less the layer for multi-token prediction
    pages = 10 * CONTEXT * 2 * 2 * 256 * BF16
    recurrent_state = 32 * 128 * 128
    convolution_state = (2 * 16 + 32) * 128 * 4
    assert total(plan, "cache") == pages + (16 + plan.snapshots) * 30 * (recurrent_state + convolution_state) * FLOAT32
    assert plan.paths == {"packed": list(range(40))}


@pytest.mark.slow
def test_gpt_oss_120b_fits_one_gpu_with_only_its_experts_in_mxfp4():
    plan = plan_published("gpt-oss-120b")
    assert plan.fits
    assert plan.parameters == 116_829_156_672
    assert total(plan, "weights") == pytest.approx(65_248_893_184, rel=1e-5)  # the size of the published files
    assert total(plan, "cache") == 18 * (CONTEXT + ring(128) + plan.snapshots * 128) * 2 * 8 * 64 * BF16


@pytest.mark.slow
def test_gemma_4_31b_has_other_heads_in_its_full_attention():
    plan = plan_published("gemma-4-31B")
    assert plan.fits
    assert plan.parameters == 31_273_088_876
    full = 10 * CONTEXT * 2 * 4 * 512 * BF16
    sliding = 50 * (ring(1024, plan.image_tokens) + plan.snapshots * 1024) * 2 * 16 * 256 * BF16
    assert total(plan, "cache") == full + sliding


def held_bytes(value, seen):
    """The bytes of all storages that an object reaches, but for scalars."""
    if isinstance(value, torch.Tensor):
        storage = value.untyped_storage()
        seen[storage.data_ptr()] = storage.nbytes() if value.ndim else 0
    elif isinstance(value, dict):
        held_bytes(list(value.values()), seen)
    elif isinstance(value, list | tuple):
        for item in value:
            held_bytes(item, seen)
    elif hasattr(value, "__dict__") and not callable(value):
        held_bytes(vars(value), seen)
    return sum(seen.values())


def cache_bytes(model):
    placed = model._engine.runner.model
    pages = [attention.cache for block in placed.blocks for attention in block.attentions]
    return held_bytes([pages, placed.context.caches, placed.snapshots.states], {})


def peak_of_tensors(run):
    """The most bytes that torch's allocator gave out during `run`, by its profiler."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        run()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return int(torch.tensor(changes).cumsum(0).max())


@pytest.mark.slow
@pytest.mark.parametrize("kind", [kind for kind in LAYER_KINDS if kind != "Mamba-1"])
def test_a_full_context_takes_no_more_cache_and_scratch_than_planned(tmp_path, kind, monkeypatch):
    # The plan is for a mixer's own code, which runs if its kernels fail their check.
    monkeypatch.setattr("snugfit.model.mixers._TOLERANCE", -1)
    with snugfit.load(make_kind(tmp_path, kind), max_model_len=1024, max_num_seqs=1, load_in_8bit=True) as model:
        runner = model._engine.runner
        prompt = ("The quick brown fox jumps over 13 lazy dogs. " * 30)[:1022]  # a token for each byte
        model._engine.scheduler.snapshots = None  # they are taken below, each at its largest
        cache_before = cache_bytes(model)
        peak = peak_of_tensors(lambda: model.generate(prompt, max_tokens=1))
        activations = peak - (cache_bytes(model) - cache_before)
        for slot in range(model.plan.snapshots):
            (sequence_id,) = runner.context.caches or [0]
            runner.copy_snapshots([SnapshotCopy(slot, sequence_id, 1024, [0])], [], running=[sequence_id])
        cache = cache_bytes(model)
        assert cache <= total(model.plan, "cache") <= 1.01 * cache
        scratch = step_scratch(runner.device_map.costs, on_gpu=False)
        assert activations <= scratch <= 3 * activations  # the profiler does not see a fused block's buffers


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Mamba-2", "gated delta net", "convolution"])
def test_a_mixer_takes_no_more_on_its_kernels(tmp_path, kind):
    with snugfit.load(make_kind(tmp_path, kind), max_model_len=1024, max_num_seqs=1, load_in_8bit=True) as model:
        model._engine.scheduler.snapshots = None
        peak = peak_of_tensors(lambda: model.generate("x" * 1022, max_tokens=1))
        assert cache_bytes(model) <= total(model.plan, "cache")
        assert peak <= step_scratch(model._engine.runner.device_map.costs, on_gpu=False)


def test_shared_kv_has_pages_again_on_a_device_without_its_source(tmp_path, monkeypatch):
    folder = make_kind(tmp_path / "model", "shared KV")
    options = {"max_model_len": 64, "disk": True, "disk_cache_dir": tmp_path}
    together = total(snugfit.plan(folder, **options), "cache")
    assert together == 64 * 2 * 2 * (32 + 64) * BF16
    assert total(snugfit.plan(folder, pipeline_parallel_size=2, **options), "cache") == 2 * together
    place_on(monkeypatch, ["disk", "disk", "cpu", "cpu"], "cpu")
    with snugfit.load(folder, **options) as model:
        assert total(model.plan, "cache") == cache_bytes(model) == 2 * together


def test_every_stage_holds_what_is_around_the_blocks(tmp_path):
    folder = make_kind(tmp_path, "shared KV")
    tensors = load_file(folder / "model.safetensors")
    outer = [tensor for name, tensor in tensors.items() if "layers" not in name and "embed_tokens" not in name]
    one = snugfit.plan(folder, gpu_memory=8)
    two = snugfit.plan(folder, gpu_memory=[8, 8], pipeline_parallel_size=2)
    rope_buffers = 512
    added = total(two, "weights") - total(one, "weights")
    assert added == pytest.approx(sum(tensor.nbytes for tensor in outer), abs=rope_buffers)


@pytest.mark.slow
def test_fewer_sequences_run_before_the_context_shrinks_or_weights_are_offloaded(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("snugfit.engine.memory_budget.resident_memory", lambda: 0)
    folder = make_kind(tmp_path / "model", "Mamba-2", mamba_d_state=256)
    ample = snugfit.plan(folder, cpu_memory=8)
    single = snugfit.plan(folder, cpu_memory=8, max_num_seqs=1)
    state = (total(ample, "cache") - total(single, "cache")) // (15 + ample.snapshots - single.snapshots)
    budget = total(ample, "total") - (13 + ample.snapshots) * state
    options = {"cpu_memory": f"{budget}B", "disk": True, "disk_cache_dir": tmp_path}
    for max_model_len in (None, 1024):
        plan = snugfit.plan(folder, max_model_len=max_model_len, **options)
        assert (plan.max_num_seqs, plan.max_model_len, plan.offloaded) == (3, 1024, False)

    with snugfit.load(folder, **options) as model:
        model.generate(["a", "b", "c", "d", "e"], max_tokens=2)
        assert model._engine.scheduler.max_num_seqs == model.plan.max_num_seqs == 3
        assert "at most 3 sequences" in caplog.text


@pytest.mark.slow
def test_a_tight_budget_takes_snapshots_before_context_and_says_so(tmp_path):
    folder = make_kind(tmp_path, "shared KV", sliding_window=256, max_position_embeddings=16384)
    snapshot = 256 * 2 * 2 * 32 * BF16
    ample = snugfit.plan(folder, cpu_memory=8)
    assert not any("Prefix caching" in sentence for sentence in ample.slow_paths)

    def plan_with_room_for(count):
        plan = snugfit.plan(folder, cpu_memory=f"{total(ample, 'total') - (ample.snapshots - count) * snapshot}B")
        assert plan.fits
        return plan.snapshots, plan.max_model_len, plan.slow_paths[-1]

    count, max_model_len, sentence = plan_with_room_for(3)
    assert (count, max_model_len) == (3, 16384)
    assert f"memory for 3 of {ample.snapshots} snapshots" in sentence
    count, max_model_len, sentence = plan_with_room_for(0)
    assert (count, max_model_len) == (0, 16384)
    assert "Prefix caching is off: no memory is left for a snapshot" in sentence
    count, max_model_len, _ = plan_with_room_for(-8)  # the context must shrink anyway
    assert count == 2
    assert 14336 <= max_model_len < 16384


def test_an_fp8_cache_is_refused_on_the_general_path(tmp_path):
    with pytest.raises(snugfit.InputError, match="fp8 would have no effect"):
        snugfit.plan(make_kind(tmp_path, "ALiBi"), kv_cache_dtype="fp8")


def test_a_plan_builds_one_expert_of_each_kind_and_counts_them_all(tmp_path, monkeypatch):
    folder = make_model(tmp_path / "model", "mixtral", num_local_experts=8)
    tensors = load_file(folder / "model.safetensors")
    tensors = {name: tensor.float() if ".experts.5." in name else tensor for name, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors")
    (tmp_path / "config.json").write_text((folder / "config.json").read_text())
    whole = built_inventory(MetaModel(Checkpoint(folder)))

    built = []
    real_expert = experts.Expert
    monkeypatch.setattr(experts, "Expert", lambda *args: built.append(args) or real_expert(*args))
    assert [block.items for block in inventory_of(folder).blocks] == [block.items for block in whole.blocks]
    assert len(built) == 2 * 2
    assert inventory_of(tmp_path).parameters == sum(tensor.numel() for tensor in tensors.values())
    assert len(built) == 2 * 2 + 2


def test_activations_are_measured_within_a_short_context(tmp_path, caplog):
    folder = make_model(tmp_path, "mpt", max_seq_len=64, max_position_embeddings=64)
    assert inventory_of(folder).activations
    assert "only estimated" not in caplog.text
