"""The host memory of a rank's process itself, in bytes: Python, the libraries, the tokenizer and the server."""

from collections import Counter
from functools import cache, lru_cache
from importlib.machinery import PathFinder
from pathlib import Path

from snugfit.config.constants import MIB, REQUEST_BYTES
from snugfit.planner.budgets import Budget
from snugfit.planner.costs import Costs
from snugfit.planner.inventory import VISION_ENCODER, Inventory

# benchmarks/plan.py measured these, except for the two of CUDA.
_IMPORTS = 410 * MIB  # Python, torch and transformers, with the code that the dry pass reaches
_TOUCHED_LATER = 16 * MIB  # their code that a run reaches, and freed memory that the allocator keeps
_UNFUSED_CODE = 20 * MIB  # torch's kernels, and the gaps in the heap that their many small tensors leave
_TRITON = 67 * MIB  # torch imports it if it is installed
_CUDA_LIBRARIES = 400 * MIB
_CUDA_ON_HOST = 640 * MIB
_PER_LAYER = 6 * 2**10  # the Python objects of one layer, in the meta model and again in the loaded one
_PROCESS_GROUP = 28 * MIB  # the connections to other ranks
_IMAGE_LIBRARIES = 16 * MIB
_SERVER_LIBRARIES = 40 * MIB
_PER_TRACED_OUTPUT = 96  # what the dry pass holds for each output of a block's linear layers
_PER_GRAMMAR = 4 * MIB  # the state of one sequence with structured output


def process_overhead(costs: Costs, budget: Budget) -> int:
    """What the process holds as it starts to load, and all that loading and running add except for tensors."""
    num_layers = sum(costs.inventory.blocks[index].items.total() for index in costs.blocks)
    layer_objects = _PER_LAYER * num_layers
    expected_at_start = _IMPORTS + _gpu_libraries(has_gpu=bool(budget.gpus)) + layer_objects
    at_start = max(expected_at_start, budget.resident)

    added = _TOUCHED_LATER + layer_objects + costs.tokenizer_memory
    if not costs.is_all_fused(on_gpu=False):
        added += _UNFUSED_CODE
    if VISION_ENCODER in costs.parts:
        added += _IMAGE_LIBRARIES
    if costs.config.parallel.world_size > 1:
        added += _PROCESS_GROUP
    if costs.is_driver and costs.config.serving:
        added += _server_overhead(costs)
    return at_start + added


@lru_cache(maxsize=16)
def dry_pass_peak(inventory: Inventory) -> int:
    """It ends before anything is loaded, but every rank runs it on the whole model."""
    num_outputs = 0
    for block, num_copies in Counter(inventory.blocks).items():
        num_outputs += num_copies * sum(parameter.shape[0] for parameter in block.items if parameter.is_linear)
    return _PER_TRACED_OUTPUT * num_outputs


def _server_overhead(costs: Costs) -> int:
    grammars = _PER_GRAMMAR * costs.max_num_seqs
    grammar_vocabulary = costs.tokenizer_memory  # grammars hold the vocabulary a second time
    return _SERVER_LIBRARIES + REQUEST_BYTES + grammars + grammar_vocabulary


def _gpu_libraries(has_gpu: bool) -> int:
    if has_gpu:
        return _CUDA_LIBRARIES + _CUDA_ON_HOST
    # A CUDA build of torch maps its libraries whether or not there is a GPU.
    if _torch_has_cuda():
        return _CUDA_LIBRARIES
    return _TRITON if _has_triton() else 0


@cache
def _has_triton() -> bool:
    return PathFinder.find_spec("triton") is not None


@cache
def _torch_has_cuda() -> bool:
    """Looks at torch's files, since importing it would take seconds."""
    spec = PathFinder.find_spec("torch")
    if spec is None or not spec.origin:
        return False
    return (Path(spec.origin).parent / "lib" / "libtorch_cuda.so").exists()
