"""The GPU kernels in Triton's interpreter, which has no bfloat16, and compiled for an H100."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from triton.runtime import interpreter

import snugfit
from snugfit.kernels.triton import experts, matmul
from snugfit.kernels.triton.kernels import TritonKernels
from tests.helpers.gpu_cases import ATTENTIONS, attention_error, experts_error, linear_error
from tests.helpers.matrices import KINDS, of_kind
from tests.helpers.tiny import FAMILIES, MOE_FAMILIES, make_model, random_ids, relative_error

SIZES = [
    (1, 1152),
    (19, 512),
    (130, 384),
]  # a last tile that is partial, columns that are split, and two tiles of tokens
CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _quicker_interpreter(monkeypatch):
    """It patches its language again for each function that a kernel calls. Once a launch and module is enough."""
    patch, launch, patched = interpreter._patch_lang, interpreter.InterpretedFunction.run, set()

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch(function)
        return None

    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
    monkeypatch.setattr(interpreter.InterpretedFunction, "run", lambda *a, **k: patched.clear() or launch(*a, **k))


@pytest.mark.parametrize("kind", KINDS)
def test_matmul_equals_the_reference(kind):
    assert all(linear_error(kind, 13, columns, tokens, torch.float16, CPU) < 2e-3 for tokens, columns in SIZES)


@pytest.mark.parametrize("kind", ["int4 zeros", "int4 shuffled", "nvfp4"])
def test_experts_equal_the_reference(kind):
    assert experts_error(kind, 256, torch.float16, CPU) < 2e-3


@pytest.mark.parametrize("case", ATTENTIONS)
def test_attention_equals_the_reference(case, monkeypatch):
    monkeypatch.setattr("snugfit.kernels.triton.attention._MAX_SPLITS", 2)
    assert attention_error(case, torch.float16, CPU) < 3e-3


@pytest.mark.parametrize("fault", [lambda x, weight: x.new_ones(len(x), 8), lambda *_: 1 / 0])
def test_a_kernel_that_is_wrong_is_named_once_and_not_used(monkeypatch, caplog, fault):
    monkeypatch.setattr("snugfit.kernels.triton.kernels.multiply", fault)
    kernels, weight, x = TritonKernels(torch.float16), of_kind("int4", 8, 128), torch.randn(1, 128).half()
    assert all(relative_error(kernels.linear(weight, None)(x), x.float() @ weight.dequantize().T) < 2e-3 for _ in "ab")
    assert caplog.text.count("The GPU kernel for IntegerWeight of (8, 128)") == 1 and not kernels.can_replay


@pytest.mark.parametrize("family", ["gemma3_text", "deepseek_v2", "qwen3_moe", "phi3"])
def test_a_model_decodes_through_the_kernels_and_replayed_steps(tmp_path, monkeypatch, caplog, family):
    replays = []

    def record(compute):  # as a graph does, it runs the first step's work again on whatever the inputs now hold
        output = compute()
        return SimpleNamespace(replay=lambda: replays.append(output.copy_(compute()))), output

    make_model(tmp_path, family, **(FAMILIES | MOE_FAMILIES)[family])
    judge = snugfit.load(tmp_path, dtype="float32", load_in_8bit=True)
    monkeypatch.setattr("snugfit.engine.cuda_graphs.GraphCapturer", lambda _: SimpleNamespace(capture=record))
    monkeypatch.setattr("snugfit.kernels.triton.attention._MAX_SPLITS", 1)
    for module in (matmul, experts):  # the interpreter is slow for each program, whatever its size
        monkeypatch.setattr(module, "tiling", lambda *case, real=matmul.tiling: real(*case) | {"BN": 512})
    monkeypatch.setattr("snugfit.model.placed.kernels_for", lambda _, dtype, *__: TritonKernels(dtype))
    model = snugfit.load(tmp_path, dtype="float16", load_in_8bit=True)
    model._engine.scheduler.max_batched_tokens = 30  # the prompt, then single tokens across the border of a page
    ids, step = random_ids(34), model._engine.step
    model._engine.step = lambda: (step(), setattr(model._engine.scheduler, "step_tokens", 1))[0]
    assert relative_error(model.logits(ids)[0, 30:], judge.logits(ids)[0, 30:]) < 0.01
    assert len(replays) == 4 and "slow" not in caplog.text


def test_every_kernel_compiles_for_sm_90():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.kernels.compile_ahead"]
    compiled = subprocess.check_output(command, cwd=Path(__file__).parents[2], env=environment, text=True).split()
    assert set(compiled) == {
        "one_token",
        "many_tokens",
        "each_choice",
        "each_expert",
        "paged",
        "join_splits",
        "normalize",
        "gate",
        "rotate",
    }
