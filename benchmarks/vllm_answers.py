"""Loads a checkpoint in vLLM and prints its answers. It runs in vLLM's own environment."""

import functools
import sys

import torch
from vllm import LLM, SamplingParams, _custom_ops

QUESTIONS = ["What is the capital of France?", "Why is the sky blue? Answer briefly."]


@functools.cache
def dequantized(q_weight: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """Unpacks the layout that vLLM repacks into: blocks of 16 outputs, each with two words for every input."""
    words = q_weight.view(len(q_weight), -1, 2).transpose(0, 1).flatten(1)
    codes = (words[..., None] >> torch.arange(0, 32, 4)) & 15
    levels = codes.flatten(1) - 8
    group_size = len(levels) // len(scales)
    return levels * scales.float().repeat_interleave(group_size, 0)


def int4_matmul(input, q_weight, scales, zeros, bias, **_) -> torch.Tensor:
    assert zeros is None
    output = input.float() @ dequantized(q_weight, scales)
    if bias is not None:
        output = output + bias
    return output.to(input.dtype)


def main() -> None:
    model = LLM(sys.argv[1], max_model_len=512, max_num_batched_tokens=512, enforce_eager=True)
    if not torch.cuda.is_available() and not hasattr(torch.ops._C, "cpu_gemm_wna16"):
        print("NOTE: vLLM's int4 matmul needs AVX-512. Torch stands in for that one operation, on vLLM's own tensors.")
        _custom_ops.cpu_gemm_wna16 = int4_matmul
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    results = model.chat(chats, SamplingParams(temperature=0, max_tokens=40))
    for question, result in zip(QUESTIONS, results, strict=True):
        print(f"{question} -> {result.outputs[0].text!r}")


if __name__ == "__main__":
    main()
