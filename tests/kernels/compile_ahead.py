"""Compiles the GPU kernels for sm_90 with no GPU, with the arguments that their own launchers give them."""

from types import SimpleNamespace

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from triton.runtime.jit import JITFunction

from snugfit.kernels.interface import BatchMetadata, KVCache, Norm, Span
from snugfit.kernels.triton.rows import gated, normalized, rotated_queries
from tests.helpers.gpu_cases import attention_error, experts_error, linear_error

CPU, H100, MAX_SHARED_BYTES = torch.device("cpu"), GPUTarget("cuda", 90, 32), 227 * 2**10
launch = JITFunction.run


def compile_only(kernel, *arguments, warmup, **options):
    compiled = launch(kernel, *arguments, warmup=True, **options)
    assert compiled.asm["cubin"] and compiled.metadata.shared <= MAX_SHARED_BYTES
    print(kernel.__name__)


JITFunction.run = compile_only
driver.set_active(
    SimpleNamespace(get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: H100)
)
for kind, tokens in [
    ("int4", 1),
    ("int4", 256),
    ("int3 zeros", 1),
    ("int4 shuffled", 9),
    ("nf4", 1),
    ("mxfp4", 9),
    ("fp8", 9),
]:
    linear_error(kind, 64, 1024, tokens, torch.bfloat16, CPU)
for case in ("sliding and capped", "fp8"):
    attention_error(case, torch.bfloat16, CPU)
experts_error("int4", 256, torch.bfloat16, CPU)
x = torch.ones(1, 96, dtype=torch.bfloat16)
gated(normalized(x, norm := Norm(x[0], 1e-6), x)[0])
rotated_queries(
    x, (norm, None), x[:, :8], x[:, :8], KVCache.empty(1, 1, 32, x.dtype, CPU), BatchMetadata([Span(0, 1, [0])], CPU)
)
