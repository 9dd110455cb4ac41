"""Compiles the GPU kernels with no GPU, as their launchers call them: for sm_90, or for a named AMD target."""

import sys
from types import SimpleNamespace

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from triton.runtime.jit import JITFunction

from snugfit.kernels.interface import BatchMetadata, KVCache, Span
from snugfit.kernels.sublayers import Norm
from snugfit.kernels.triton.mixers import TritonMixers
from snugfit.kernels.triton.rows import add_rms_norm, rope_and_cache, silu_and_mul
from tests.helpers.gpu_cases import attention_error, experts_error, linear_error

CPU = torch.device("cpu")
H100 = GPUTarget("cuda", 90, 32)
MAX_SHARED_BYTES = 227 * 2**10
MATMULS = [
    ("int4", 1),
    ("int4", 256),
    ("int3 zeros", 1),
    ("int4 shuffled", 9),
    ("nf4", 1),
    ("mxfp4", 9),
    ("fp8", 9),
    ("Q4_K", 1),
    ("Q4_K", 9),
]
launch = JITFunction.run


def compile_only(kernel, *arguments, warmup, **options):
    compiled = launch(kernel, *arguments, warmup=True, **options)
    assert compiled.kernel
    assert compiled.metadata.shared <= MAX_SHARED_BYTES
    print(kernel.__name__)


def compile_for(target):
    JITFunction.run = compile_only
    driver.set_active(
        SimpleNamespace(get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target)
    )


def compile_for_amd(name):
    compile_for(GPUTarget("hip", name, 64))
    for kind in ("int4", "int3 zeros", "nf4"):
        linear_error(kind, 128, 4096, 1, torch.bfloat16, CPU)


def compile_for_h100():
    compile_for(H100)
    for kind, tokens in MATMULS:
        linear_error(kind, 64, 1024, tokens, torch.bfloat16, CPU)
    for case in ("sliding and softcapped", "fp8"):
        attention_error(case, torch.bfloat16, CPU)
    attention_error("chunked with sinks", torch.bfloat16, CPU, dim=512)
    experts_error("int4", 256, torch.bfloat16, CPU)

    x = torch.ones(1, 96, dtype=torch.bfloat16)
    norm = Norm(x[0], 1e-6)
    add_rms_norm(x, norm, added=x)
    silu_and_mul(x)
    cache = KVCache.empty(1, 1, 32, x.dtype, CPU)
    metadata = BatchMetadata([Span(0, 1, [0])], CPU)
    rope_and_cache(x, query_norm=norm, key_norm=None, cos=x[:, :8], sin=x[:, :8], cache=cache, metadata=metadata)

    state = torch.zeros(3, 96)
    TritonMixers().convolve([1], [state], x, weight=x.expand(4, -1), bias=x[0], has_silu=True)
    heads = x.view(1, 2, 48)
    for beta in (None, x[:, :2]):
        TritonMixers().recur([1], [state], heads, heads, heads, decay=x[:, :2], beta=beta)


if __name__ == "__main__":
    if sys.argv[1:]:
        compile_for_amd(sys.argv[1])
    else:
        compile_for_h100()
