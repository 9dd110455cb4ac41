"""`snugfit.plan`: whether a model fits, and where each part goes."""

import logging
import os
from dataclasses import replace
from typing import Any

from snugfit.checkpoint.adapters.config import ADAPTER_CONFIG
from snugfit.checkpoint.locate import locate
from snugfit.checkpoint.reference import reference, revision_of
from snugfit.checkpoint.sidefiles import is_gguf_folder
from snugfit.config.engine_config import EngineConfig
from snugfit.config.gguf_mixes import MIXES
from snugfit.config.presets import check_mean_bits, chosen_scheme
from snugfit.config.settings import Settings, note_unneeded_flags
from snugfit.planner.budgets import Budget, stated_budgets
from snugfit.planner.counting import inventory_of, with_planned_adapters
from snugfit.planner.inventory import Inventory
from snugfit.planner.mixes import in_mix
from snugfit.planner.mtp import may_want_mtp
from snugfit.planner.nodes import over_nodes
from snugfit.planner.planner import Placement, Planner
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
    nnodes: int = 1,
    revision: str | None = None,
    base_model: str | os.PathLike[str] | None = None,
    **memory: Any,
) -> Plan:
    """Plans for the model as it is, or as `compress` would leave it. It takes the memory options of `load`.

    With several nodes, those options describe each of them.
    """
    model = reference(model, revision, base_model)
    if engine:
        engine = engine.lower()
    if engine not in (None, "vllm", "serve"):
        raise InputError(f"--for {engine}: choose vllm, or serve for snugfit's own server.")
    config = Settings(**memory, serving=engine == "serve").resolve()
    if nnodes == 1:
        budgets = stated_budgets(config.device, config.parallel.world_size)
    else:
        config, budgets = over_nodes(config, nnodes)
    has_gpu = bool(budgets[0].gpus)
    inventory = inventory_of(model, counts_mtp=may_want_mtp(config, has_gpu) and engine != "vllm")
    if config.draft_model:
        inventory = replace(inventory, draft=inventory_of(config.draft_model))
    if bits is not None:
        scheme_name, base_scheme = chosen_scheme(scheme or "W4A16", None)
        check_mean_bits(bits, scheme_name, [base_scheme])
    will_compress = bool(scheme or group_size is not None or bits)
    if will_compress:
        target_name, target_scheme = chosen_scheme(scheme or "W4A16", group_size)
        is_mix = target_name in MIXES and not bits
        inventory = in_mix(inventory, target_name) if is_mix else inventory.in_scheme(target_scheme, bits)

    inventory = with_planned_adapters(inventory, model, config, will_compress)

    note_unneeded_flags(config, has_gpu, bool(inventory.schemes))
    if engine == "vllm" and has_gpu and not config.device.gpu_memory_utilization:
        planner = _planner_for_vllm(inventory, config, budgets)
    else:
        planner = Planner.of(inventory, config, budgets)
    placement = _best_placement(planner)
    result = Plan._of(planner, placement)
    if engine != "vllm" or not placement.fits:
        return result

    if will_compress and inventory.schemes:
        command, notes = vllm_command("OUT", placement, nnodes)
        notes.append("OUT stands for the folder that `snugfit compress` writes.")
    elif _is_adapter_or_gguf(model):
        command, notes = vllm_command("OUT", placement, nnodes)
        notes.append("OUT stands for the folder that `snugfit convert --for vllm` writes. Plan again for its size.")
    else:
        command, notes = vllm_command(str(model), placement, nnodes, revision_of(model))
    if config.lora_modules:
        notes.append("Add --enable-lora, --max-lora-rank and your --lora-modules to the command.")
    for note in notes:
        log.warning("%s", note)
    return replace(result, vllm_command=command)


def _is_adapter_or_gguf(model: str | os.PathLike[str]) -> bool:
    folder = locate(model, weights=False)
    return is_gguf_folder(folder) or (folder / ADAPTER_CONFIG).is_file()


def _planner_for_vllm(inventory: Inventory, config: EngineConfig, budgets: list[Budget]) -> Planner:
    """A planner that uses only VLLM_GPU_UTILIZATION of each GPU."""
    device = replace(config.device, gpu_memory_utilization=VLLM_GPU_UTILIZATION)
    reduced_budgets = []
    for budget in budgets:
        gpus = {name: int(size * VLLM_GPU_UTILIZATION) for name, size in budget.gpus.items()}
        reduced_budgets.append(replace(budget, gpus=gpus))
    return Planner.of(inventory, replace(config, device=device), reduced_budgets)


def _best_placement(planner: Planner) -> Placement:
    """Stated GPUs may be another machine's, so this machine's CPU memory must not count against them."""
    placement = planner.best()
    device = planner.config.device
    states_only_gpus = planner.budgets[0].gpus and device.gpu_memory and device.cpu_memory is None
    if placement.fits or not states_only_gpus:
        return placement
    gpu_budgets = [replace(budget, cpu=0, disk=0) for budget in planner.budgets]
    without_host = replace(planner, budgets=gpu_budgets).best()
    if not without_host.fits:
        return placement
    log.warning("The host is left out: this machine has too little memory for it. --cpu-memory counts it.")
    return without_host
