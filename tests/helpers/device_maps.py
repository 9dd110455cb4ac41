"""Forces a device map on a tiny model, whose weights are too small for a memory limit to do that."""

from dataclasses import replace

from snugfit.planner import planner
from snugfit.planner.experts import OffloadedExperts


def offload_experts(monkeypatch, count, device):
    """Moves `count` of each block's routed experts to the CPU or the disk."""
    real_assign_devices = planner.assign_devices

    def assign_devices(costs, budget, may_offload):
        experts = {index: OffloadedExperts(count, device) for index in costs.blocks if costs.experts(index)}
        return replace(real_assign_devices(costs, budget, may_offload), offloaded_experts=experts)

    monkeypatch.setattr(planner, "assign_devices", assign_devices)


def place_on(monkeypatch, blocks, others):
    """`blocks` lists each block's device. `others` is one device for all other parts, or a dict of them by name."""
    real_assign_devices = planner.assign_devices

    def device_of(part):
        if isinstance(part, int):
            return blocks[part]
        if isinstance(others, str):
            return others
        return others[part]

    def assign_devices(costs, budget, may_offload):
        devices = {part: device_of(part) for part in costs.parts}
        device_map = real_assign_devices(costs, budget, may_offload)
        return replace(device_map, devices=devices)

    monkeypatch.setattr(planner, "assign_devices", assign_devices)
