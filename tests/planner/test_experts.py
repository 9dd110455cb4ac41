"""Routed experts leave the GPU before anything that attention needs."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import snugfit
from snugfit.planner.experts import spread_evenly
from tests.helpers.tiny import MOE_FAMILIES, make_model


def by_name(plan):
    return {device["name"]: device for device in plan.devices}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "num_blocks", "num_experts", "options"),
    [
        ("Mixtral-8x22B", 56, 56 * 8, {"gpu_memory": 24, "cpu_memory": 96}),
        ("DeepSeek-V2.5", 60, 59 * 160, {"gpu_memory": 24, "cpu_memory": 128}),
        ("Mixtral-8x22B", 56, 56 * 8, {"gpu_memory": "24,16", "cpu_memory": 96}),
        ("Mixtral-8x22B", 56, 56 * 8, {"gpu_memory": "24,24", "cpu_memory": 96, "tensor_parallel_size": 2}),
    ],
)
def test_a_large_moe_keeps_a_long_context_on_the_gpus_and_fills_them(shared, model, num_blocks, num_experts, options):
    plan = snugfit.plan(shared / "configs" / model, scheme="W4A16", **options)
    *gpus, cpu = plan.devices
    assert plan.fits and plan.offloaded
    assert plan.max_model_len == 32768
    assert plan.max_num_batched_tokens == 4096
    assert (cpu["cache_bytes"], cpu["blocks"]) == (0, [])
    assert {block for gpu in gpus for block in gpu["blocks"]} == set(range(num_blocks))
    assert sum(device["experts"] for device in plan.devices) == num_experts
    for gpu in gpus:
        assert gpu["experts"]
        assert gpu["total_bytes"] > 0.95 * gpu["budget_bytes"]
    assert "Decoding runs without CUDA graphs: some experts run on the CPU." in plan.slow_paths


@pytest.mark.slow
def test_experts_go_to_disk_when_memory_is_short(shared, monkeypatch):
    monkeypatch.setattr("snugfit.planner.budgets.free_disk", lambda folder: 2**40)
    plan = snugfit.plan(shared / "configs/Mixtral-8x22B", scheme="W4A16", gpu_memory=24, cpu_memory=32, disk=True)
    devices = by_name(plan)
    assert plan.fits and len(devices["cuda:0"]["blocks"]) == 56
    assert all(device["experts"] for device in plan.devices)
    assert devices["cpu"]["total_bytes"] > 0.95 * devices["cpu"]["budget_bytes"]
    assert any("read from disk" in sentence for sentence in plan.slow_paths)


def test_the_flags_of_llama_cpp_count_blocks_from_the_first(tmp_path, cli):
    model = make_model(tmp_path, "mixtral", **MOE_FAMILIES["mixtral"])

    def experts(*flags):
        plan = json.loads(cli("plan", model, "--gpu-memory", 8, "--json", *flags).out)
        return [device["experts"] for device in plan["devices"]]

    assert experts() == [8, 0]
    assert experts("--n-cpu-moe", 1) == [4, 4]
    assert experts("--cpu-moe") == experts("-ncmoe", 99) == [0, 8]
    assert "routed experts: 8 (" in cli("plan", model, "--gpu-memory", 8, "-cmoe").out
    assert cli("plan", model, "--n-cpu-moe", -1).status == 2
    assert "forbids offload" in cli("plan", model, "--gpu-memory", 8, "--cpu-memory", 0, "--cpu-moe").err


@given(st.lists(st.integers(1, 200), min_size=1, max_size=20), st.floats(0, 1))
def test_each_block_gives_up_the_same_fraction_of_its_experts(sizes, fraction):
    num_offloaded = int(fraction * sum(sizes))
    counts = spread_evenly(num_offloaded, dict(enumerate(sizes)))
    assert sum(counts.values()) == num_offloaded
    for index, size in enumerate(sizes):
        assert counts.get(index, 0) <= size
        assert abs(counts.get(index, 0) - size * num_offloaded / sum(sizes)) < 1
