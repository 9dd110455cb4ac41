"""The plan: its arithmetic beside transformers' own models, its search, and its flags."""

import json
import re
import shlex
import subprocess
import sys
from dataclasses import replace
from itertools import pairwise, product

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import snugfit
from snugfit.architectures.spec import COLWISE, COLWISE_GATHER_OUTPUT, ROWWISE, AttentionSpec, BlockSpec
from snugfit.config.engine_config import EngineConfig
from snugfit.config.presets import SCHEMES
from snugfit.planner.budgets import Budget
from snugfit.planner.costs import KVCacheSize
from snugfit.planner.counting import inventory_of
from snugfit.planner.planner import Planner
from snugfit.planner.sharding import ShardPlan, plan_shards
from tests.helpers.tiny import FAMILIES, MOE_FAMILIES, make_model

GIB = 2**30
PARTS = ("weights", "vision", "cache", "scratch")


def described(folder, **config):
    """A model that is only a config.json. What it leaves out is as in Llama 7B."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "torch_dtype": "bfloat16"} | config))
    return folder


def total(plan, key):
    return sum(device[f"{key}_bytes"] for device in plan.devices)


def blocks_by_device(plan):
    return {device["name"]: len(device["blocks"]) for device in plan.devices if device["blocks"]}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "flags", "offloaded"),
    [
        ("llava-v1.6-34b", "--scheme W4A16 --gpu-memory 22,22,22,22 -tp 4", False),
        ("llava-v1.6-34b", "--gpu-memory 48 48", False),
        ("llava-v1.6-34b", "--gpu-memory 48 --cpu-memory 64", True),
        ("llava-13b", "--scheme w4a16 --gpu-memory 12", False),
        ("llava-1.5-13b", "--scheme W4A16 --gpu-memory 12GiB", False),
        ("llava-1.5-13b", "--load-in-4bit --gpu-memory 7 --cpu_memory 16", True),
        ("gemma-2-27b", "--scheme W8A8 --gpu-memory 48", False),
        ("DeepSeek-V2.5", "--scheme W4A16 --gpu-memory 80,80,80,80,80,80,80,80 -tp 8", False),
        ("Llama-3.1-70B", "--scheme W4A16 --gpu-memory 24,24", False),
        ("Mixtral-8x22B", "--scheme W4A16 --gpu-memory 24,24,24,24 -tp 2 -pp 2", False),
        ("Phi-3-mini-4k", "--cpu-memory 4 --disk --device cpu", True),
    ],
)
def test_large_models_fit_the_machines_that_people_have(shared, cli, name, flags, offloaded):
    result = cli("plan", shared / "configs" / name, *flags.split(), "--json")
    plan = json.loads(result.out)
    assert (result.status, plan["fits"], plan["offloaded"]) == (0, True, offloaded)
    assert plan["max_model_len"] >= 2048
    for device in plan["devices"]:
        assert sum(device[f"{part}_bytes"] for part in PARTS) == device["total_bytes"] <= device["budget_bytes"]
    config = transformers.AutoConfig.from_pretrained(shared / "configs" / name)
    auto = transformers.AutoModelForImageTextToText if "llava" in name else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        assert plan["parameters"] == auto.from_config(config).num_parameters()
    vision_bytes = sum(device["vision_bytes"] for device in plan["devices"])
    assert (vision_bytes > 0.6 * GIB) == ("llava" in name)


def test_the_arithmetic_imports_no_torch():
    modules = "snugfit.planner.planner, snugfit.planner.report, snugfit.planner.vllm"
    subprocess.run([sys.executable, "-c", f"import sys, {modules}; assert 'torch' not in sys.modules"], check=True)


@pytest.mark.slow
def test_it_draws_a_bar_for_each_device(shared, cli):
    result = cli("plan", shared / "configs/llava-13b", "--gpu-memory", "16,16", "--for", "vllm")
    assert result.status == 0
    assert len(re.findall(r"^cuda:\d +█+.* of 15.20 GiB$", result.out, re.MULTILINE)) == 2
    vllm_flags = shlex.split(result.out.splitlines()[-1])[3:]
    expected = "--max-model-len 2048 --max-num-seqs 16 --tensor-parallel-size 2 --gpu-memory-utilization 0.95"
    assert vllm_flags == expected.split()


@pytest.mark.parametrize("family", [*FAMILIES, *MOE_FAMILIES])
def test_the_config_alone_gives_the_plan_that_the_headers_give(tmp_path, family):
    folder = make_model(tmp_path / "model", family, **(FAMILIES | MOE_FAMILIES)[family])
    alone = described(tmp_path / "alone", **json.loads((folder / "config.json").read_text()))
    from_headers = snugfit.plan(folder, gpu_memory=8, cpu_memory=0)
    from_config = snugfit.plan(alone, gpu_memory=8, cpu_memory=0)
    assert from_config.parameters == from_headers.parameters == snugfit.inspect(folder).parameters
    # transformers builds DeepSeek's routers in float32, and the test saves them in bfloat16.
    router_bytes = 2 * 4 * (128 + 1) if "deepseek" in family else 0
    assert total(from_config, "total") == pytest.approx(total(from_headers, "total"), abs=64 + router_bytes)


@pytest.mark.parametrize(
    ("name", "bytes_a_token", "snapshot_bytes"),
    [
        ("Llama-3.1-70B", 80 * 2 * 8 * 128 * 2, 0),
        ("DeepSeek-V2.5", 60 * (512 + 64) * 2, 0),
        # Half its blocks keep a window and a step.
        ("gemma-2-27b", 23 * 2 * 16 * 128 * 2 * (1 + 4640 / 8192), 23 * 2 * 16 * 128 * 2 * 4096),
    ],
)
@pytest.mark.slow
def test_the_kv_cache_counts_grouped_heads_mla_and_sliding_windows(shared, name, bytes_a_token, snapshot_bytes):
    def cache(scale=1, **options):
        options |= {"gpu_memory": 999, "max_model_len": 8192, "max_num_batched_tokens": 512}
        plan = snugfit.plan(shared / "configs" / name, **options)
        return total(plan, "cache") / scale - plan.snapshots * snapshot_bytes

    expected = 8192 * bytes_a_token
    assert cache() == expected
    assert cache(max_num_seqs=3) == 3 * expected
    assert cache(scale=0.5, kv_cache_dtype="fp8") == expected


@pytest.mark.slow
def test_what_does_not_fit_exits_1_and_every_suggestion_fits(shared, cli):
    asked = ["plan", shared / "configs/llava-1.5-13b", "--gpu-memory", 30, "--cpu-memory", 0, "--max-model-len", 4096]
    result = cli(*asked, "--max-num-seqs", 2, "--json")
    suggestions = json.loads(result.out)["suggestions"]
    assert result.status == 1 and "TOO MUCH" in cli(*asked, "--max-num-seqs", 2).out
    flags = [re.search(r"--\S+ [\w.]+", suggestion)[0].split() for suggestion in suggestions]
    assert [flag for flag, _ in flags] == [
        "--max-model-len",
        "--max-num-seqs",
        "--kv-cache-dtype",
        "--scheme",
        "--cpu-memory",
    ]
    assert [cli(*asked, "--max-num-seqs", 2, *more).status for more in flags] == [0] * 5


@pytest.mark.parametrize(
    ("flags", "check"),
    [
        ("--gpu-split 8,8", lambda plan: len(blocks_by_device(plan)) == 2),
        ("--pre_layer 20", lambda plan: blocks_by_device(plan) == {"cuda:0": 20, "cpu": 12}),
        ("--gpu-layers 0", lambda plan: blocks_by_device(plan) == {"cpu": 32}),
        ("--cpu-offload-gb 2", lambda plan: 2 < plan.devices[1]["weights_bytes"] / GIB < 2.7),
        ("--gpu-memory-utilization 0.5", lambda plan: plan.devices[0]["budget_bytes"] == 12 * GIB),
        (
            "--gpu-memory 4 --cpu-memory 4 --disk",
            lambda plan: list(blocks_by_device(plan)) == ["cuda:0", "cpu", "disk"],
        ),
        ("--ctx-size 1K", lambda plan: plan.max_model_len == 1024),
        ("--session-len 1k", lambda plan: plan.max_model_len == 1000),
        ("--max-model-len auto", lambda plan: plan.max_model_len == 2048),
        ("--load-4bit", lambda plan: total(plan, "weights") < 4 * GIB),
        ("--load-in-8bit", lambda plan: 6 * GIB < total(plan, "weights") < 7 * GIB),
        ("--gpu-memory 9,9 --tp 2", lambda plan: blocks_by_device(plan) == {"cuda:0": 32, "cuda:1": 32}),
        ("--gpu-memory 9,9 -pp 2", lambda plan: blocks_by_device(plan) == {"cuda:0": 16, "cuda:1": 16}),
        ("--device cuda:1", lambda plan: blocks_by_device(plan) == {"cuda:1": 32}),
        ("--auto-devices", "--auto-devices is not needed"),
        ("--cache-max-entry-count 0.2", "--cache-max-entry-count is not needed"),
        ("--gpu-memory 0 --gpu-layers 3", "--gpu-layers is not needed: no GPU"),
        ("--device cpu", "error: --gpu-memory cannot go with --device cpu"),
        ("-tp 2", "error: 2 ranks need a GPU each"),
        ("--max-model-len 9999", "error: --max-model-len 9999 is more than the 2048"),
        ("--kv-cache-dtype int4", "error: --kv-cache-dtype int4"),
        ("--gpu-memory 0 --cpu-memory 0", "error: --cpu-memory 0 leaves nothing"),
    ],
)
def test_each_flag_takes_effect_or_says_why_not(tmp_path, cli, flags, check):
    result = cli("plan", described(tmp_path), "--gpu-memory", 24, "--cpu-memory", 64, *flags.split(), "--json")
    if isinstance(check, str):
        assert check in result.err
    else:
        assert check(snugfit.Plan(**json.loads(result.out)))


@pytest.mark.slow
def test_the_context_shrinks_before_weights_are_offloaded(tmp_path):
    model = described(tmp_path, max_position_embeddings=32768)
    ample = snugfit.plan(model, gpu_memory=48, cpu_memory=64)
    tight = snugfit.plan(model, gpu_memory=18, cpu_memory=64)
    short = snugfit.plan(model, gpu_memory=12, cpu_memory=64)
    assert ample.max_model_len == 32768 > tight.max_model_len > short.max_model_len == 2048
    assert (ample.offloaded, tight.offloaded, short.offloaded) == (False, False, True)
    assert snugfit.plan(model, gpu_memory=18, cpu_memory=64, max_model_len=tight.max_model_len + 256).offloaded


@pytest.mark.slow
def test_a_budget_that_just_holds_the_text_model_does_not_hold_the_vision_encoder(shared, tmp_path):
    config = json.loads((shared / "configs/llava-v1.6-34b/config.json").read_text())
    options = {"scheme": "W4A16", "cpu_memory": 0, "max_model_len": 4096}
    text = snugfit.plan(described(tmp_path, **config["text_config"]), gpu_memory=48, **options)
    whole = snugfit.plan(shared / "configs/llava-v1.6-34b", gpu_memory=f"{total(text, 'total')}B", **options)
    assert not whole.fits and whole.image_tokens == 2928


@pytest.mark.slow
def test_a_tied_embedding_is_counted_once(tmp_path):
    tied = snugfit.plan(described(tmp_path, tie_word_embeddings=True), gpu_memory=24)
    untied = snugfit.plan(described(tmp_path, tie_word_embeddings=False), gpu_memory=24)
    embedding_parameters = 32000 * 4096
    assert untied.parameters - tied.parameters == embedding_parameters
    assert total(untied, "weights") - total(tied, "weights") == 2 * embedding_parameters


@pytest.mark.slow
@given(st.lists(st.floats(0.9, 4), min_size=2, max_size=4), st.integers(1, 5), st.sampled_from([32000, 256000]))
def test_a_placement_without_offload_is_found_whenever_there_is_one(tmp_path_factory, sizes, layers, vocab_size):
    folder = described(tmp_path_factory.mktemp("config"), num_hidden_layers=layers, vocab_size=vocab_size)
    budget = Budget({f"cuda:{index}": int(size * GIB) for index, size in enumerate(sizes)}, 64 * GIB, 0)
    planner = Planner.of(inventory_of(folder), EngineConfig(), [budget])
    found = planner.at(KVCacheSize(512, 1), may_offload=True).ranks[0]
    assert found.fits
    fits_on_gpus = any(device_map.fits for device_map in every_device_map_on_gpus(found))
    assert found.offloaded != fits_on_gpus


def every_device_map_on_gpus(device_map):
    """Yields each way to put the parts on the GPUs that keeps the blocks in order."""
    parts = list(device_map.devices)
    for gpus in product(device_map.budget.gpus, repeat=len(parts)):
        devices = dict(zip(parts, gpus, strict=True))
        if all(devices[block] <= devices[next_block] for block, next_block in pairwise(device_map.costs.blocks)):
            yield replace(device_map, devices=devices)


RATIOS = st.lists(st.floats(1, 9), min_size=2, max_size=6).map(tuple)


def indices(spans):
    return [index for span in spans for index in span]


@given(st.integers(1, 6), st.integers(1, 5), st.sampled_from([64, 128]), RATIOS)
def test_each_head_is_on_one_rank_with_its_kv_head_and_its_columns(kv_heads, queries_per_kv, head_dim, ratios):
    heads = kv_heads * queries_per_kv
    ratios = ratios[:heads]
    attention = AttentionSpec("attn", heads, kv_heads, head_dim, head_dim, scale=1.0)
    styles = (("attn.q", COLWISE), ("attn.k", COLWISE), ("attn.o", ROWWISE))
    block = BlockSpec(attentions=(attention,), tp_styles=styles)
    plans = ShardPlan(0, ratios, ratios, group_size=128).all_ranks()
    assert indices(plan.heads(block, attention) for plan in plans) == list(range(heads))
    for plan in plans:
        local_heads = plan.heads(block, attention)
        local_kv_heads = plan.kv_heads(block, attention)
        assert local_heads and len(local_heads) % len(local_kv_heads) == 0
        assert {head // queries_per_kv for head in local_heads} == set(local_kv_heads)
        queries = plan.shard(block, "attn.q", heads * head_dim, 256).rows
        assert queries == range(local_heads.start * head_dim, local_heads.stop * head_dim)
        assert plan.shard(block, "attn.o", 256, heads * head_dim).columns == queries
        keys = plan.shard(block, "attn.k", kv_heads * head_dim, 256).rows
        assert keys == range(local_kv_heads.start * head_dim, local_kv_heads.stop * head_dim)


@given(st.integers(1, 9), st.integers(1, 40), RATIOS)
def test_shards_cover_each_layer_once_and_keep_groups_whole(groups, num_experts, ratios):
    size = 128 * groups
    block = BlockSpec(tp_styles=(("up", COLWISE), ("down", ROWWISE), ("gathered", COLWISE_GATHER_OUTPUT)))
    plans = ShardPlan(0, ratios, ratios, group_size=128).all_ranks()
    assert indices(plan.vocab(32000) for plan in plans) == list(range(32000))
    assert indices(plan.experts(num_experts) for plan in plans) == list(range(num_experts))
    for layer in ("up", "gathered"):
        assert indices(plan.shard(block, layer, size, 256).rows for plan in plans) == list(range(size))
    for plan in plans:
        columns = plan.shard(block, "down", 256, size).columns
        assert columns and columns == plan.shard(block, "up", size, 256).rows
        assert plan.shard(block, "unlisted", size, 256).shape == (size, 256)
        if groups >= len(ratios):
            assert columns.start % 128 == 0


def test_more_ranks_than_heads_are_refused(llama):
    inventory = inventory_of(llama).in_scheme(SCHEMES["W4A16"])
    assert len(plan_shards(inventory, [1] * 4, [1] * 4)) == 4
    with pytest.raises(snugfit.InputError, match="sharded over 4 ranks at most"):
        plan_shards(inventory, [1] * 5, [1] * 5)


@pytest.mark.slow
def test_eight_heads_use_three_unequal_gpus(tmp_path):
    model = described(tmp_path, num_attention_heads=8)
    plan = snugfit.plan(model, gpu_memory=[9, 5.5, 3.5], cpu_memory=0, tensor_parallel_size=3, max_model_len=2048)
    first, second, third = [device["weights_bytes"] for device in plan.devices]
    assert plan.fits and first > second > third > GIB


@pytest.mark.parametrize("config", [{"hidden_size": "wide"}, {"num_hidden_layers": 10**9}, {"num_key_value_heads": 5}])
def test_a_config_that_makes_no_model_is_refused(tmp_path, config):
    with pytest.raises(
        snugfit.InputError, match=r"does not describe a usable model|describes a model that does not run"
    ):
        snugfit.plan(described(tmp_path, **config))


@pytest.mark.parametrize(
    ("size", "choice"), [(24, "W8A16"), (7, r"mixed precision at [56]\."), (5.2, r"mixed precision at 3\.")]
)
def test_fit_chooses_the_most_bits_that_fit(tmp_path, out, caplog, size, choice):
    model = described(tmp_path / "model")
    machine = {"gpu_memory": size, "max_model_len": 2048}
    estimate = snugfit.compress(model, out, fit=True, dry_run=True, **machine)
    assert re.search(f"--fit chose {choice}", caplog.text)
    assert snugfit.plan(model, bits=estimate.bits_per_weight, cpu_memory=0, **machine).fits
    if size != 24:  # there, 8 bits fit with memory to spare
        assert not snugfit.plan(model, bits=estimate.bits_per_weight + 0.15, cpu_memory=0, **machine).fits


def test_fit_writes_a_model_or_says_why_not(llama, out, cli):
    assert "No width fits" in cli("compress", llama, out, "--fit", "--gpu-memory", "0.1").err
    assert "--scheme cannot go with --fit" in cli("compress", llama, out, "--fit", "--scheme", "FP8").err
    assert "--cpu-memory goes with --fit" in cli("compress", llama, out, "--cpu-memory", 4).err
    done = cli("compress", llama, out, "--fit", "--cpu-memory", 4, "--algorithm", "rtn")
    assert done.status == 0 and "--fit chose W8A16" in done.err and "W8A16" in done.out


def test_compress_chooses_groups_that_the_ranks_shard_evenly(tmp_path, out):
    source = make_model(tmp_path / "source", intermediate_size=384, hidden_size=256)
    report = snugfit.compress(source, out, algorithm="rtn", tensor_parallel_size=2, progress=False)
    assert report.group_size == 64


def test_a_list_of_amounts_ends_before_the_model(cli, llama):
    plan = json.loads(cli("plan", "--gpu-memory", "7", "900MiB", llama, "--gpu-layers", "-1", "--json").out)
    assert [device["budget_bytes"] for device in plan["devices"][:2]] == [7 * 2**30, 900 * 2**20]
    assert cli("run", llama, "--gpu-layers", "1", "2", "Hi", "--max-tokens", "1").status == 0


@pytest.mark.slow
def test_the_vllm_line_asks_for_what_was_planned(shared):
    options = {"scheme": "W4A16", "gpu_memory": "0,24,24", "tensor_parallel_size": 2, "dtype": "half"}
    line = snugfit.plan(shared / "configs/Llama-3.1-70B", engine="vllm", **options).vllm_command
    context = snugfit.plan(shared / "configs/Llama-3.1-70B", gpu_memory_utilization=0.95, **options).max_model_len
    assert line.startswith("CUDA_VISIBLE_DEVICES=1,2 vllm")
    assert f"-len {context} " in line
    assert "--dtype float16" in line


@pytest.mark.parametrize(
    "flags",
    [
        "plan --gpu-memory 24 --gpu-layers 1 --cpu-memory 0",
        "plan --scheme FP8 --bits 3",
        "compress out --fit --gpu-memory 4 --ignore down_proj --dry-run",
    ],
)
def test_flags_that_contradict_each_other_are_refused(cli, llama, flags):
    command, *others = flags.split()
    assert "cannot go with" in cli(command, llama, *others).err
