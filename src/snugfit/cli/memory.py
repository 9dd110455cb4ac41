"""The memory flags, under snugfit's names and those of its peers."""

import re
from argparse import ArgumentParser, BooleanOptionalAction
from collections.abc import Iterable
from dataclasses import fields
from typing import Any

import snugfit
from snugfit.config.settings import Settings
from snugfit.utils.machine import torchrun_size

_GPU_MEMORY = ("--gpu-memory", "--gpu-split")
_GPU_LAYERS = ("--gpu-layers", "--pre-layer", "--n-gpu-layers")
_AMOUNT = re.compile(r"(\d[\d.]*+([kmgt]i?b?|(?<=\d{4})b)?,?)+", re.IGNORECASE)  # 7b is a model


def add_memory_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("memory (with none given, what the machine has)").add_argument
    add(*_GPU_MEMORY, metavar="SIZE", help="one a GPU, such as 22,22; a bare number is GiB")
    add("--cpu-memory", metavar="SIZE", help="for the whole process, or all ranks of a machine; 0 forbids offload")
    add("--disk", action="store_true", help="offload to disk what memory does not hold")
    add("--disk-cache-dir", metavar="FOLDER", help="for packed weights on disk (default: ~/.cache/snugfit)")
    add("--max-model-len", "--ctx-size", "--session-len", metavar="N", help="the context (default: auto, what fits)")
    add(
        "--max-num-seqs",
        type=int,
        metavar="N",
        help="sequences at once, each with KV cache for a full context (default: 16, or 256 to serve on GPUs)",
    )
    add("--max-num-batched-tokens", type=int, metavar="N", help="the tokens of one step (default: the plan chooses)")
    add("--max-image-pixels", type=int, metavar="N", help="of the largest image (default: 4096 by 4096)")
    add("--tensor-parallel-size", "-tp", "--tp", type=int, metavar="N", help="ranks that each layer is sharded over")
    add("--pipeline-parallel-size", "-pp", type=int, metavar="N", help="stages that the blocks are split between")
    add("--kv-cache-dtype", metavar="fp8", help="auto (default), or fp8 for half the KV cache")
    add("--load-in-4bit", "--load-4bit", action="store_true", help="round a float model to nearest as it loads")
    add("--load-in-8bit", "--load-8bit", action="store_true")
    add("--gpu-memory-utilization", type=float, metavar="FRACTION", help="of each GPU's memory, 0 to 1")
    add("--cpu-offload-gb", type=float, metavar="N", help="offload at least this much from each GPU")
    add(*_GPU_LAYERS, type=counts, metavar="N", help="the most blocks on GPUs")
    add("--cpu-moe", "-cmoe", action="store_true", help="keep all routed experts on the CPU")
    add("--n-cpu-moe", "-ncmoe", type=int, metavar="N", help="keep those of the first N blocks on the CPU")
    add(
        "--speculate",
        type=int,
        metavar="N",
        help="always N draft tokens, from the text so far or --draft-model; by default a CPU drafts where it pays",
    )
    add(
        "--draft-model",
        metavar="MODEL",
        help="a small model with the same tokenizer, which proposes 3 draft tokens by default",
    )
    add(
        "--round-activations",
        action=BooleanOptionalAction,
        help="quantize activations as the checkpoint tells engines to (default: in eval, and with the cuda extra)",
    )
    add("--enforce-eager", action="store_true", help="use no CUDA graphs")
    add("--auto-devices", action="store_true", help="accepted, and not needed")
    add("--cache-max-entry-count", type=float, metavar="FRACTION", help="accepted, and not needed")
    add("--device", help="auto (default), cpu, cuda or cuda:N")
    add("--dtype", help="auto (default) is the fast path; float32 is exact; also bfloat16, float16")


def add_lora_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--lora-modules", action="extend", nargs="+", metavar="NAME=PATH", help="adapters that requests choose by name"
    )


def with_lists_joined(words: Iterable[str]) -> list[str]:
    """Amounts that spaces separate become one word. argparse's own lists would swallow a model or a prompt."""
    joined: list[str] = []
    for word in words:
        follows_an_amount = len(joined) >= 2 and joined[-2] in _GPU_MEMORY + _GPU_LAYERS
        if follows_an_amount and _AMOUNT.fullmatch(word):
            joined[-1] += f" {word}"
        else:
            joined.append(word)
    return joined


def counts(text: str) -> list[int]:
    return [int(count) for count in text.replace(",", " ").split()]


def take_fields(options: dict[str, Any], config_class: type[Any]) -> dict[str, Any]:
    """Takes those options out of `options` that are fields of a dataclass."""
    return {field.name: options.pop(field.name) for field in fields(config_class) if field.name in options}


def take_memory_options(options: dict[str, Any]) -> dict[str, Any]:
    """Takes the memory flags out of `options`. Under torchrun, -tp is by default all the ranks that -pp leaves."""
    memory = take_fields(options, Settings)
    world_size = torchrun_size()
    if world_size > 1:
        pp_size = max(1, memory.get("pipeline_parallel_size", 1))
        memory.setdefault("tensor_parallel_size", max(1, world_size // pp_size))
    return memory


def load_model(options: dict[str, Any]) -> "snugfit.Model":
    """Loads the model, and takes it and its memory flags out of `options`."""
    return snugfit.load(options.pop("model"), **take_memory_options(options))
