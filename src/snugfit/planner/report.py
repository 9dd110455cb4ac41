"""A placement as users see it."""

from dataclasses import asdict, dataclass, field, fields
from typing import Any

from snugfit.planner.advice import tokens_per_second, ways_to_fit
from snugfit.planner.device_map import DeviceMap, MemoryUsage
from snugfit.planner.planner import Placement, Planner
from snugfit.planner.slow_paths import slow_paths_of
from snugfit.utils.units import format_size


@dataclass(frozen=True)
class Plan:
    """Each of `devices` has name, budget_bytes, total_bytes and the four that sum to it, and what lies there."""

    fits: bool
    offloaded: bool  # a decoder weight lies below the fastest tier that has a budget
    parameters: int
    max_model_len: int
    max_num_seqs: int
    cache_tokens: int  # that running sequences share
    image_tokens: int  # of the largest picture
    devices: list[dict[str, Any]]
    ranks: list[list[dict[str, Any]]]  # the devices of each process
    tokens_per_second: float  # rough
    suggestions: list[str]  # what would fit, if this does not
    vllm_command: str | None = None
    slow_paths: list[str] = field(default_factory=list)  # each with its reason

    @classmethod
    def _of(cls, planner: Planner, placement: Placement) -> "Plan":
        inventory, room = planner.inventory, placement.cache_size
        return cls(
            fits=placement.fits,
            offloaded=placement.offloaded,
            parameters=inventory.parameters,
            max_model_len=room.max_model_len,
            max_num_seqs=planner.config.scheduler.max_num_seqs,
            cache_tokens=room.max_model_len * room.num_seqs,
            image_tokens=inventory.spec.image_tokens,
            devices=_devices(placement.ranks),
            ranks=[_devices([rank]) for rank in placement.ranks],
            tokens_per_second=tokens_per_second(placement),
            suggestions=[] if placement.fits else list(ways_to_fit(planner, placement)),
            slow_paths=slow_paths_of(placement),
        )

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


def shortage(plan: Plan) -> str:
    fullest = max(
        (device for rank in plan.ranks for device in rank), key=lambda d: d["total_bytes"] / d["budget_bytes"]
    )
    need, have = (format_size(fullest[key]) for key in ("total_bytes", "budget_bytes"))
    where = fullest["name"] + " of one rank" * (len(plan.ranks) > 1)
    problem = f"The model does not fit: with a context of {plan.max_model_len:,}, {where} needs {need} and has {have}."
    return "\n  ".join([problem + " These would fit:" * bool(plan.suggestions), *plan.suggestions])


def _devices(ranks: list[DeviceMap]) -> list[dict[str, Any]]:
    names = dict.fromkeys([*(name for rank in ranks for name in rank.budget.gpus), *ranks[0].budget.devices])
    return [_device(name, [rank for rank in ranks if name in rank.usage]) for name in names]


def _device(name: str, ranks: list[DeviceMap]) -> dict[str, Any]:
    keys = [*(usage.name for usage in fields(MemoryUsage)), "total"]
    parts = {part for rank in ranks for part, tier in rank.devices.items() if tier == name}
    return {
        "name": name,
        "budget_bytes": sum(rank.budget.devices[name] for rank in ranks),
        **{f"{key}_bytes": sum(getattr(rank.usage[name], key) for rank in ranks) for key in keys},
        "blocks": sorted(part for part in parts if isinstance(part, int)),
        "parts": sorted(part for part in parts if isinstance(part, str)),
    }
