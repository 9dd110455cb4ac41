"""A placement as users see it."""

from dataclasses import asdict, dataclass, field
from typing import Any

from snugfit.config.constants import MAX_BATCHED_TOKENS
from snugfit.planner.advice import tokens_per_second, ways_to_fit
from snugfit.planner.device_map import DeviceMap
from snugfit.planner.planner import Placement, Planner
from snugfit.planner.slow_paths import paths_of, slow_paths_of
from snugfit.utils.units import format_size

_MAX_LISTED_RUNS = 5


@dataclass(frozen=True)
class Plan:
    """Whether a model fits, and where its parts lie.

    Each of `devices` has a name, budget_bytes, total_bytes, the four sizes that sum to that, its blocks and its parts,
    and the number and the bytes of its routed experts.
    """

    fits: bool
    offloaded: bool  # whether a weight of the language model lies below the fastest device that has a budget
    parameters: int
    max_model_len: int
    max_num_seqs: int
    cache_tokens: int  # what the KV cache holds for all running sequences
    image_tokens: int  # what the largest image takes of the context
    devices: list[dict[str, Any]]
    ranks: list[list[dict[str, Any]]]  # the devices of each process
    tokens_per_second: float  # a rough decoding speed
    suggestions: list[str]  # what would fit, if this does not
    vllm_command: str | None = None  # a line for each node
    slow_paths: list[str] = field(default_factory=list)  # each with its reason
    paths: dict[str, list[int]] = field(default_factory=dict)  # the blocks that take each: general, packed or fused
    snapshots: int = 0  # of sliding windows and state, that prefix caching may keep
    max_num_batched_tokens: int = MAX_BATCHED_TOKENS  # of one step, and so of one chunk of a prefill

    @classmethod
    def _of(cls, planner: Planner, placement: Placement) -> "Plan":
        inventory = planner.inventory
        cache_size = placement.cache_size
        return cls(
            fits=placement.fits,
            offloaded=placement.offloaded,
            parameters=inventory.parameters,
            max_model_len=cache_size.max_model_len,
            max_num_seqs=placement.max_num_seqs,
            cache_tokens=cache_size.num_tokens,
            image_tokens=inventory.spec.image_tokens,
            devices=_describe_devices(placement.ranks),
            ranks=[_describe_devices([rank]) for rank in placement.ranks],
            tokens_per_second=tokens_per_second(placement),
            suggestions=[] if placement.fits else list(ways_to_fit(planner, placement)),
            slow_paths=slow_paths_of(placement),
            paths=paths_of(placement),
            snapshots=cache_size.num_snapshots,
            max_num_batched_tokens=placement.config.scheduler.max_batched_tokens,
        )

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


def shortage(plan: Plan) -> str:
    """The message for a plan that does not fit: its fullest device, and the suggestions."""
    devices = [device for rank in plan.ranks for device in rank]
    fullest = max(devices, key=lambda device: device["total_bytes"] / device["budget_bytes"])
    needed = format_size(fullest["total_bytes"])
    budget = format_size(fullest["budget_bytes"])
    name = fullest["name"]
    if len(plan.ranks) > 1:
        name += " of one rank"
    problem = (
        f"The model does not fit: with a context of {plan.max_model_len:,}, {name} needs {needed} and has {budget}."
    )
    if plan.suggestions:
        problem += " These would fit:"
    return "\n  ".join([problem, *plan.suggestions])


def describe_paths(plan: Plan) -> str:
    """Such as "Blocks: 30 general (0-2, 4-6, ...), 10 packed (3, 7, ...)." """
    phrases = []
    for path, blocks in plan.paths.items():
        which = f" ({_runs(blocks)})" if len(plan.paths) > 1 else ""
        phrases.append(f"{len(blocks)} {path}{which}")
    return f"Blocks: {', '.join(phrases)}."


def _runs(indices: list[int]) -> str:
    firsts = [index for index in indices if index - 1 not in indices]
    lasts = [index for index in indices if index + 1 not in indices]
    runs = [str(first) if first == last else f"{first}-{last}" for first, last in zip(firsts, lasts, strict=True)]
    if len(runs) > _MAX_LISTED_RUNS:
        runs[_MAX_LISTED_RUNS - 2 : -1] = ["..."]
    return ", ".join(runs)


def _describe_devices(ranks: list[DeviceMap]) -> list[dict[str, Any]]:
    """One entry for each device, GPUs first. Those of the CPU and the disk sum over the ranks."""
    names = [name for rank in ranks for name in rank.budget.gpus]
    names.extend(ranks[0].budget.devices)
    return [_describe_device(name, ranks) for name in dict.fromkeys(names)]


def _describe_device(name: str, ranks: list[DeviceMap]) -> dict[str, Any]:
    ranks = [rank for rank in ranks if name in rank.usage]
    usages = [rank.usage[name] for rank in ranks]
    parts = {part for rank in ranks for part, device in rank.devices.items() if device == name}
    num_experts = 0
    experts_bytes = 0
    for rank in ranks:
        for index, count in rank.experts_on(name).items():
            num_experts += count
            experts_bytes += rank.costs.experts_size(index, count, on_gpu=name in rank.budget.gpus).movable
    return {
        "name": name,
        "budget_bytes": sum(rank.budget.devices[name] for rank in ranks),
        "weights_bytes": sum(usage.weights for usage in usages),
        "vision_bytes": sum(usage.vision for usage in usages),
        "cache_bytes": sum(usage.cache for usage in usages),
        "scratch_bytes": sum(usage.scratch for usage in usages),
        "overhead_bytes": sum(usage.overhead for usage in usages),
        "total_bytes": sum(usage.total for usage in usages),
        "blocks": sorted(part for part in parts if isinstance(part, int)),
        "parts": sorted(part for part in parts if isinstance(part, str)),
        "experts": num_experts,
        "experts_bytes": experts_bytes,
    }
