"""What the plan does with the memory that is left, and with several machines."""

import shlex

import pytest

import snugfit
from tests.planner.test_plan import described

LONG = {"max_position_embeddings": 131072, "num_key_value_heads": 8}


def fill(device):
    return device["total_bytes"] / device["budget_bytes"]


@pytest.mark.slow
def test_a_server_fills_its_gpu_with_cache_and_a_program_does_not(tmp_path):
    model = described(tmp_path, **LONG)
    server = snugfit.plan(model, gpu_memory=40, cpu_memory=32, engine="serve")
    program = snugfit.plan(model, gpu_memory=40, cpu_memory=32)
    assert (server.max_num_seqs, program.max_num_seqs) == (256, 16)
    assert program.cache_tokens == 131072 < server.cache_tokens < 2 * 131072
    assert 0.96 < fill(server.devices[0]) <= 0.97
    assert server.devices[0]["cache_bytes"] == server.cache_tokens * 32 * 2 * 8 * 128 * 2


def test_a_cache_grows_no_further_than_its_sequences_can_use(llama):
    plan = snugfit.plan(llama, gpu_memory=24, cpu_memory=32, max_model_len=64, engine="serve")
    assert plan.cache_tokens == 256 * 64


@pytest.mark.slow
def test_a_server_on_a_cpu_leaves_most_memory_to_others_unless_it_is_stated(tmp_path, monkeypatch):
    monkeypatch.setattr("snugfit.planner.budgets.available_memory", lambda: 64 * 2**30)
    model = described(tmp_path, **LONG)
    shared_machine = snugfit.plan(model, device="cpu", engine="serve")
    stated = snugfit.plan(model, device="cpu", cpu_memory=64, engine="serve")
    assert (shared_machine.max_num_seqs, shared_machine.max_num_batched_tokens) == (16, 512)
    assert shared_machine.cache_tokens > 131072
    assert fill(shared_machine.devices[0]) < 0.65 < 0.96 < fill(stated.devices[0])


def test_the_prefill_size_follows_the_gpu_unless_it_is_stated(llama):
    def prefill(**options):
        return snugfit.plan(llama, cpu_memory=32, **options).max_num_batched_tokens

    assert [prefill(gpu_memory=24), prefill(gpu_memory=80)] == [2048, 8192]
    assert prefill(gpu_memory=80, max_num_batched_tokens=100) == 100
    with pytest.raises(snugfit.InputError, match="--max-num-seqs"):
        prefill(max_num_batched_tokens=8)


def test_each_node_gets_its_vllm_line(llama):
    plan = snugfit.plan(llama, gpu_memory="8,8", cpu_memory=32, nnodes=2, engine="vllm")
    first, second = map(shlex.split, plan.vllm_command.splitlines())
    assert "--tensor-parallel-size 2 --pipeline-parallel-size 2" in shlex.join(first)
    assert first[-6:] == ["--nnodes", "2", "--node-rank", "0", "--master-addr", "HEAD_NODE_IP"]
    assert second == [*first[:-3], "1", "--master-addr", "HEAD_NODE_IP", "--headless"]
    assert [device["name"] for device in plan.devices] == ["cuda:0", "cuda:1", "node1/cuda:0", "node1/cuda:1", "cpu"]
    with pytest.raises(snugfit.InputError, match="the 4 GPUs of 2 nodes"):
        snugfit.plan(llama, gpu_memory="8,8", nnodes=2, tensor_parallel_size=3)
