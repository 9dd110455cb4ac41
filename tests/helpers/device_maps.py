"""Putting the parts of a tiny model where a test wants them. Its weights are too small for a budget to do that."""

from dataclasses import replace

from snugfit.planner import planner


def place_on(monkeypatch, blocks, others):
    """`blocks` has a tier for each. `others` is one tier, or one for each name."""
    real = planner.assign_devices

    def seat(costs, budget, may_offload):
        tiers = {
            part: blocks[part] if isinstance(part, int) else others if isinstance(others, str) else others[part]
            for part in costs.parts
        }
        return replace(real(costs, budget, may_offload), devices=tiers)

    monkeypatch.setattr(planner, "assign_devices", seat)
