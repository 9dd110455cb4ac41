"""Compiles the GPU kernels for sm_90 with no GPU, with the arguments that their own launchers give them."""

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

from gpu_cases import attention_error, linear_error
from matrices import of_kind
from snugfit.kernels.gpu.matmul import Stack
from snugfit.kernels.gpu.tiles import operand_of

CPU = torch.device("cpu")


def compile_only(kernel, *positional, grid, warmup, num_warps=4, **named):
    given = dict(zip(kernel.arg_names, positional, strict=False)) | named
    constants = {parameter.name: given[parameter.name] for parameter in kernel.params if parameter.is_constexpr}
    types = {name: "constexpr" if name in constants else mangle_type(given[name]) for name in kernel.arg_names}
    source = ASTSource(kernel, types, constants)
    assert triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": num_warps}).asm["cubin"]
    print(kernel.__name__)


JITFunction.run = compile_only
for kind, tokens in [
    ("int4", 1),
    ("int4", 256),
    ("int3 zeros", 1),
    ("int4 shuffled", 9),
    ("nvfp4", 1),
    ("mxfp4", 9),
    ("fp8", 9),
    ("int8", 1),
]:
    linear_error(kind, 64, 1024, tokens, torch.bfloat16, CPU)
for case in ("sliding and capped", "fp8"):
    attention_error(case, torch.bfloat16, CPU)
stack = Stack.of([operand_of(of_kind("int4", 64, 1024)) for _ in range(2)])
stack.multiply(torch.ones(2, 1024).bfloat16(), torch.arange(4), torch.tensor([0, 2, 4]))
