"""The GPU kernels in Triton's interpreter, which has no bfloat16, and compiled for an H100."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from triton.runtime import interpreter

import snugfit
from snugfit.kernels import reference
from snugfit.kernels.checks import PROBE_TOKENS
from snugfit.kernels.interface import AttentionParams, BatchMetadata, KVCache, Span
from snugfit.kernels.sublayers import MLP, Norm, PlainBlock, Residual, SelfAttention
from snugfit.kernels.triton import experts, matmul, tuning
from snugfit.kernels.triton.kernels import TritonKernels
from snugfit.kernels.triton.operands import arranged, operand_of
from tests.gpu_check import is_kernel_failure
from tests.helpers.gpu_cases import ATTENTIONS, attention_error, experts_error, linear_error, mxfp4_weight
from tests.helpers.matrices import GGUF_TYPES, KINDS, of_kind, random_weight
from tests.helpers.tiny import FAMILIES, MOE_FAMILIES, make_model, random_ids, relative_error

# Tokens and columns that give a partial last tile, split columns, and two tiles of tokens.
SIZES = [(1, 1152), (19, 512), (130, 384)]
CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _quicker_interpreter(monkeypatch):
    """The interpreter patches its language for each function that a kernel calls. Once a launch and module will do."""
    patch = interpreter._patch_lang
    launch = interpreter.InterpretedFunction.run
    patched = set()

    def patch_once(function):
        if function.__module__ in patched:
            return None
        patched.add(function.__module__)
        return patch(function)

    def launch_afresh(*arguments, **options):
        patched.clear()
        return launch(*arguments, **options)

    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
    monkeypatch.setattr(interpreter.InterpretedFunction, "run", launch_afresh)


def run_without_interpreter(module, *arguments):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", module, *map(str, arguments)]
    return subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, text=True, capture_output=True)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_matmul_equals_the_reference(kind):
    for tokens, columns in SIZES:
        assert linear_error(kind, 13, columns, tokens, torch.float16, CPU) < 2e-3


@pytest.mark.slow
@pytest.mark.parametrize("type_name", GGUF_TYPES)
def test_matmul_takes_every_gguf_type(type_name):
    for tokens, columns in [(1, 768), (19, 512)]:
        assert linear_error(type_name, 13, columns, tokens, torch.float16, CPU) < 2e-3


@pytest.mark.parametrize("type_name", ["Q4_K", "Q6_K"])
def test_matmul_takes_a_shard_that_cuts_a_superblock(type_name):
    weight = of_kind(type_name, 5, 256).slice_columns(range(32, 128))
    for tokens in (1, 2):
        x = torch.randn(tokens, 96).half()
        actual = matmul.multiply(x, operand_of(arranged(weight)))
        assert relative_error(actual.float(), x.float() @ weight.dequantize().T) < 2e-3


def test_layers_of_mixed_types_are_merged_where_they_are_alike():
    kernels = TritonKernels(torch.float16)
    weights = [of_kind(type_name, 4, 256) for type_name in ("Q4_K", "Q4_K", "Q6_K")]
    query, key, value = (kernels.linear(weight, None) for weight in weights)
    merged = kernels.merge([query, key, value])
    x = torch.randn(1, 256).half()
    expected = x.float() @ torch.cat([weight.dequantize() for weight in weights]).T
    assert relative_error(merged(x).float(), expected) < 2e-3
    assert query.owner() is key.owner() is not None
    assert list(kernels.checks.passed.values()) == [True, True]


@pytest.mark.parametrize("kind", ["int4 zeros", "int4 shuffled", "nvfp4", "Q4_K"])
def test_experts_equal_the_reference(kind):
    assert experts_error(kind, 256, torch.float16, CPU) < 2e-3


@pytest.mark.parametrize("has_bias", [False, True])
def test_experts_are_fused_only_without_biases(has_bias):
    kernels = TritonKernels(torch.float16)
    bias = torch.ones(128).half() if has_bias else None
    gate, up, down = (kernels.linear(of_kind("int4", 128, 128), bias) for _ in range(3))
    assert (kernels.experts([[[gate, up], [down]]], one_by_one=None) is None) == has_bias


@pytest.mark.slow
@pytest.mark.parametrize("case", ATTENTIONS)
def test_attention_equals_the_reference(case, monkeypatch):
    monkeypatch.setattr("snugfit.kernels.triton.attention._MAX_SPLITS", 2)
    assert attention_error(case, torch.float16, CPU) < 3e-3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dim", "kv_heads", "heads"),
    [(16, 1, 19), (24, 3, 3), (80, 1, 5), (96, 1, 2), (112, 1, 3), (320, 1, 1), (512, 1, 2)],
)
def test_attention_takes_any_shape(dim, kv_heads, heads, monkeypatch):
    monkeypatch.setattr("snugfit.kernels.triton.attention._MAX_SPLITS", 2)
    assert attention_error("chunked with sinks", torch.float16, CPU, dim, kv_heads, heads) < 3e-3


def test_attention_is_checked_once_for_each_shape_whatever_the_sinks_hold(monkeypatch):
    monkeypatch.setattr("snugfit.kernels.triton.attention._MAX_SPLITS", 1)
    torch.manual_seed(0)
    kernels = TritonKernels(torch.float16)
    metadata = BatchMetadata([Span(0, 2, [0])], CPU)
    for dim in (16, 16, 24):
        params = AttentionParams(128, 0.3, sinks=torch.randn(256)[::2])
        query, key, value = torch.randn(dim, 130, 2).half().permute(2, 1, 0).split([128, 1, 1], 1)
        cache = KVCache.empty(1, 1, dim, torch.float16, CPU)
        cache.keys.fill_(torch.nan)
        kernels.attend(query, key, value, params, cache, metadata)
    assert list(kernels.checks.passed.values()) == [True, True]


@pytest.mark.slow
@pytest.mark.parametrize("tokens", [1, 9, 70])
def test_mxfp4_of_the_width_of_gpt_oss_runs_packed(tokens):
    torch.manual_seed(0)
    weight = mxfp4_weight(13, 2880)
    bias = torch.randn(13).half() * 50
    x = torch.randn(tokens, 2880).half()
    kernels = TritonKernels(torch.float16)
    actual = kernels.linear(kernels.pack(weight), bias)(x)
    assert list(kernels.checks.passed.values()) == [True]
    assert relative_error(actual.float(), x.float() @ weight.dequantize().T + bias) < 2e-3


@pytest.mark.parametrize("fault", [lambda x, *_: x.new_ones(len(x), 8), lambda *_: 1 / 0])
def test_a_kernel_that_is_wrong_is_named_once_and_not_used(monkeypatch, caplog, fault):
    monkeypatch.setattr("snugfit.kernels.triton.layers.multiply", fault)
    kernels = TritonKernels(torch.float16)
    weight = of_kind("int4", 8, 128)
    x = torch.randn(1, 128).half()
    for _ in range(2):
        assert relative_error(kernels.linear(weight, None)(x), x.float() @ weight.dequantize().T) < 2e-3
    assert caplog.text.count("The GPU kernel for IntegerWeight of (8, 128)") == 1
    assert is_kernel_failure(caplog.records[-1].getMessage())
    assert kernels.can_replay  # the reference matmul depends on its tensors alone


def test_wrong_attention_is_found_before_a_long_sequence_comes(monkeypatch):
    def only_one_page(query, value_dim, params, cache, metadata):
        return reference.attend_to_cache(query, value_dim, replace(params, window=32), cache, metadata)

    monkeypatch.setattr("snugfit.kernels.triton.attention.attend", only_one_page)
    kernels = TritonKernels(torch.float16)
    kernels.checks_ahead = True
    x = torch.randn(1, 1, 16).half()
    cache = KVCache.empty(1, 1, 16, torch.float16, CPU)
    kernels.attend(x, x, x, AttentionParams(1, 0.3), cache, BatchMetadata([Span(0, 1, [0])], CPU))
    assert is_kernel_failure(kernels.slow_paths.sentences[0])
    assert not kernels.can_replay


def test_tiles_are_tuned_once_and_a_wrong_one_never_wins(tmp_path, monkeypatch):
    timed = []

    def multiply(x, operand, config):
        timed.append(config)
        is_wrong = config["BLOCK_N"] < matmul.launch_config(operand.layout, len(x))["BLOCK_N"]
        return (x.float() @ weight.dequantize().T).half() * (2 if is_wrong else 1)

    def milliseconds(run):
        run()
        return timed[-1]["BLOCK_N"] / timed[-1]["BLOCK_K"] ** 0.5

    def load():
        kernels = TritonKernels(torch.float16)
        kernels.checks_ahead = True
        kernels.finish(kernels.linear(weight, None))
        assert not kernels.slow_paths.sentences
        return kernels.tiles

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr("snugfit.kernels.triton.kernels.MIN_TUNED_ELEMENTS", 0)
    monkeypatch.setattr("snugfit.kernels.triton.kernels.multiply", multiply)
    monkeypatch.setattr("snugfit.kernels.triton.layers.multiply", multiply)
    monkeypatch.setattr(tuning, "_milliseconds", milliseconds)
    weight = of_kind("int4", 8, 128)
    tiles = load()
    assert len(tiles) == len(PROBE_TOKENS)
    for (layout, tokens), config in tiles.items():
        default = matmul.launch_config(layout, tokens)
        assert (config["BLOCK_N"], config["BLOCK_K"]) == (default["BLOCK_N"], 2 * default["BLOCK_K"])

    next(tmp_path.rglob("*.json")).write_text("{")
    assert load() == tiles
    monkeypatch.setattr(tuning, "_milliseconds", None)
    assert load() == tiles


@pytest.mark.parametrize("tokens", [1, 3])
def test_every_tile_that_is_tried_gives_the_product(tokens):
    weight = of_kind("int4 zeros", 5, 512)
    operand = operand_of(weight)
    x = torch.randn(tokens, 512).half()
    for config in tuning.candidates(matmul.launch_config(operand.layout, tokens)):
        assert relative_error(matmul.multiply(x, operand, config).float(), x.float() @ weight.dequantize().T) < 2e-3


def test_running_out_of_memory_does_not_mark_a_kernel_as_bad():
    kernels = TritonKernels(torch.float16)
    expected = torch.ones(4)
    result = torch.ones(4)

    def out_of_memory():
        raise torch.OutOfMemoryError

    with pytest.raises(torch.OutOfMemoryError):
        kernels.checks.run(("matmul",), fast=out_of_memory, slow=lambda: expected)
    assert kernels.can_replay
    assert not kernels.slow_paths.sentences
    assert kernels.checks.run(("matmul",), fast=lambda: result, slow=lambda: expected) is result


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma3_text", "deepseek_v2", "qwen3_moe", "phi3"])
def test_a_model_decodes_through_the_kernels_and_replayed_steps(tmp_path, monkeypatch, caplog, family):
    replays = []
    launch_config = matmul.launch_config

    def capture(compute):  # as a graph does, a replay runs the first step again on whatever the inputs now hold
        return SimpleNamespace(replay=lambda: replays.append(compute()))

    def large_tiles(layout, tokens):  # the interpreter is slow for each program, whatever its size
        return launch_config(layout, tokens) | {"BLOCK_N": 512}

    make_model(tmp_path, family, **(FAMILIES | MOE_FAMILIES)[family])
    reference = snugfit.load(tmp_path, dtype="float32", load_in_8bit=True)
    monkeypatch.setattr("snugfit.engine.cuda_graphs.GraphCapturer", lambda _: SimpleNamespace(capture=capture))
    monkeypatch.setattr("snugfit.kernels.triton.attention._MAX_SPLITS", 1)
    monkeypatch.setattr(matmul, "launch_config", large_tiles)
    monkeypatch.setattr(experts, "launch_config", large_tiles)
    monkeypatch.setattr("snugfit.model.placed.kernels_for", lambda _, dtype, *__: TritonKernels(dtype))
    # On a CPU, the plan would rule out fusing and graphs for a stated dtype.
    monkeypatch.setattr("snugfit.planner.obstacles.kernels_obstacle", lambda *_, **__: None)
    model = snugfit.load(tmp_path, dtype="float16", load_in_8bit=True, max_num_seqs=1)
    replays.clear()

    # One prefill, and then single tokens across the border of a page.
    scheduler = model._engine.scheduler
    scheduler.max_batched_tokens = 30
    step = model._engine.step

    def step_then_decode():
        result = step()
        scheduler.max_batched_tokens = 1
        return result

    model._engine.step = step_then_decode
    ids = random_ids(34)
    assert relative_error(model.logits(ids)[0, 30:], reference.logits(ids)[0, 30:]) < 0.01
    assert len(replays) == 4
    assert not is_kernel_failure(caplog.text)


def test_a_block_sums_each_sublayer_over_the_ranks():
    """A second rank with the same shards would double what each sublayer adds."""

    def added(**options):
        torch.manual_seed(0)
        kernels = TritonKernels(torch.float16)
        query, key, value, out, gate, up, down = (kernels.linear(random_weight(4, 64, 2, 32), None) for _ in range(7))
        residual = Residual(Norm(torch.ones(64).half(), 1e-6), **options)
        attention = SelfAttention([query, key, value], out)
        block = kernels.block(PlainBlock(residual, attention, residual, MLP([gate, up], down)))
        hidden = torch.randn(1, 3, 64).half() / 16
        cos = torch.ones(1, 3, 32).half()
        cache = KVCache.empty(2, 1, 32, torch.float16, CPU)
        output = block(hidden, cos, 0 * cos, AttentionParams(2, 0.2), cache, BatchMetadata([Span(0, 3, [0])], CPU))
        return (output - hidden).float()

    summed = added(all_reduce=lambda part: part + part)
    assert relative_error(summed, added(multiplier=2.0)) < 0.005
    assert relative_error(summed, added()) > 0.5


@pytest.mark.slow
def test_every_kernel_compiles_for_sm_90():
    process = run_without_interpreter("tests.kernels.compile_ahead")
    assert process.returncode == 0, process.stderr
    assert set(process.stdout.split()) == {
        "gemv_kernel",
        "gemm_kernel",
        "moe_gemv_kernel",
        "moe_gemm_kernel",
        "paged_attention_kernel",
        "merge_splits_kernel",
        "add_rms_norm_kernel",
        "silu_and_mul_kernel",
        "rope_and_cache_kernel",
        "convolve_kernel",
        "recur_kernel",
    }


@pytest.mark.slow
def test_the_matmul_for_one_token_compiles_for_amd():
    process = run_without_interpreter("tests.kernels.compile_ahead", "gfx942")
    assert process.returncode == 0, process.stderr
    assert set(process.stdout.split()) == {"gemv_kernel"}


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="Triton can launch here")
def test_a_model_answers_rightly_where_triton_cannot_launch(tmp_path):
    process = run_without_interpreter("tests.kernels.cannot_launch", make_model(tmp_path))
    assert process.returncode == 0, process.stderr
    for kernel in ("IntegerWeight", "attention", "the fused block does not run"):
        assert kernel in process.stdout


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="torch finds no GPU")
def test_the_checks_on_a_real_gpu_pass():
    process = run_without_interpreter("tests.gpu_check")
    assert process.returncode == 0, process.stdout + process.stderr
