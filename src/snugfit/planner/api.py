"""`snugfit.plan`: whether a model fits, and where each part goes."""

import logging
import os
from dataclasses import replace
from typing import Any

from snugfit.config.presets import check_mean_bits, chosen_scheme
from snugfit.config.settings import Settings, note_unneeded_flags
from snugfit.planner.budgets import stated_budgets
from snugfit.planner.inventory import inventory_of
from snugfit.planner.planner import Planner
from snugfit.planner.report import Plan
from snugfit.planner.vllm import VLLM_GPU_UTILIZATION, vllm_command
from snugfit.utils.errors import InputError

log = logging.getLogger(__name__)


def plan(
    model: str | os.PathLike[str],
    *,
    scheme: str | None = None,
    group_size: int | None = None,
    bits: float | None = None,
    engine: str | None = None,
    **memory: Any,
) -> Plan:
    """For the model as it is, or as `compress` would leave it. It takes the memory options of `load`."""
    if (engine := engine and engine.lower()) not in (None, "vllm", "serve"):
        raise InputError(f"--for {engine}: choose vllm, or serve for snugfit's own server.")
    config = Settings(**memory, serving=engine == "serve").resolve()
    inventory = inventory_of(model)
    if bits is not None:
        name, own = chosen_scheme(scheme or "W4A16", None)
        check_mean_bits(bits, name, [own])
    if is_changed := bool(scheme or group_size is not None or bits):
        inventory = inventory.in_scheme(chosen_scheme(scheme or "W4A16", group_size)[1], bits)
    budgets = stated_budgets(config.device, config.parallel.world_size)
    note_unneeded_flags(config, bool(budgets[0].gpus), bool(inventory.schemes))
    if engine == "vllm" and budgets[0].gpus and not config.device.gpu_memory_utilization:
        config = replace(config, device=replace(config.device, gpu_memory_utilization=VLLM_GPU_UTILIZATION))
        budgets = [
            replace(b, gpus={name: int(size * VLLM_GPU_UTILIZATION) for name, size in b.gpus.items()}) for b in budgets
        ]
    planner = Planner.of(inventory, config, budgets)
    placement = planner.best()
    if not placement.fits and budgets[0].gpus and config.device.gpu_memory and config.device.cpu_memory is None:
        # The GPUs may be another machine's, so this one's memory must not count against them.
        elsewhere = replace(planner, budgets=[replace(budget, cpu=0, disk=0) for budget in budgets]).best()
        if elsewhere.fits:
            log.warning("The host is left out: this machine has too little memory for it. --cpu-memory counts it.")
            placement = elsewhere
    result = Plan._of(planner, placement)
    if engine != "vllm" or not placement.fits:
        return result
    command, notes = vllm_command("OUT" if is_changed and inventory.schemes else str(model), placement)
    for note in [*notes, *["OUT stands for the folder that `snugfit compress` writes."] * ("OUT" in command.split())]:
        log.warning("%s", note)
    return replace(result, vllm_command=command)
