"""`--fit`: the highest precision in which a model runs on a given machine, with nothing offloaded."""

import logging
import os
from bisect import bisect_left
from dataclasses import dataclass, replace

from snugfit.compression.recipe import recipe_from_flags
from snugfit.compression.request import request_for
from snugfit.config.engine_config import EngineConfig
from snugfit.config.gguf_mixes import mix_for_bits
from snugfit.config.presets import chosen_scheme
from snugfit.planner.budgets import stated_budgets
from snugfit.planner.costs import KVCacheSize
from snugfit.planner.counting import inventory_of
from snugfit.planner.inventory import Inventory
from snugfit.planner.mixes import in_mix
from snugfit.planner.planner import Placement, Planner
from snugfit.planner.report import Plan, shortage
from snugfit.utils.errors import DoesNotFitError

log = logging.getLogger(__name__)

_DEFAULT_CONTEXT = 4096
_MARGIN_BITS = 0.05  # in mixed precision, some blocks are larger than the mean
_STEPS_PER_BIT = 20  # mixed precision is tried in steps of 0.05 bits
_SCALE_BITS = 16
_MIN_GGUF_BITS = 3.0  # Q2_K's 2.625, and an output layer in Q6_K


@dataclass(frozen=True)
class Choice:
    scheme: str
    bits: float | None = None  # the mean bits a weight, in mixed precision

    def __str__(self) -> str:
        return f"mixed precision at {self.bits} bits a weight" if self.bits else self.scheme


class Fit:
    def __init__(self, config: EngineConfig) -> None:
        self.config = config
        self.budgets = stated_budgets(config.device, config.parallel.world_size)
        # If only GPUs are stated, they may be another machine's. So this one's memory and disk do not count.
        if config.device.gpu_memory and config.device.cpu_memory is None and self.budgets[0].gpus:
            self.budgets = [replace(budget, cpu=0, disk=0) for budget in self.budgets]

    def choose(
        self, model: str | os.PathLike[str], group_size: int | None, format: str | None, engine: str | None
    ) -> Choice:
        choices = _choices(group_size, format, engine)
        inventory = inventory_of(model)

        def place(choice: Choice) -> tuple[Planner, Placement]:
            _, scheme = chosen_scheme(choice.scheme, group_size)
            mean_bits = choice.bits + _MARGIN_BITS if choice.bits else None
            if str(format).lower() != "gguf":
                return self._place(inventory.in_scheme(scheme, mean_bits))
            if choice.bits is None:
                return self._place(in_mix(inventory, choice.scheme))
            with_quantized_ends = in_mix(inventory, mix_for_bits(choice.bits))
            return self._place(with_quantized_ends.in_scheme(scheme, mean_bits))

        def is_too_large(choice: Choice) -> bool:
            _, placement = place(choice)
            return not placement.fits

        num_fitting = bisect_left(choices, True, key=is_too_large)
        if num_fitting == 0:
            planner, placement = place(choices[0])
            plan = Plan._of(planner, placement)
            raise DoesNotFitError(f"No width fits without offload, not even {choices[0]}.\n{shortage(plan)}")
        best = choices[num_fitting - 1]
        _, placement = place(best)
        context = f"{placement.cache_size.max_model_len:,}"
        log.warning("--fit chose %s, the most that runs with a context of %s and nothing offloaded.", best, context)
        return best

    def check(self, written: str | os.PathLike[str]) -> None:
        """Plans the written checkpoint, and warns if it does not fit after all."""
        planner, placement = self._place(inventory_of(written))
        if not placement.fits:
            log.warning("The bit widths came out unevenly. %s", shortage(Plan._of(planner, placement)))

    def _place(self, inventory: Inventory) -> tuple[Planner, Placement]:
        spec = inventory.spec
        context = self.config.cache.max_model_len
        if not context:
            context = min(spec.max_model_len, max(_DEFAULT_CONTEXT, 2 * spec.image_tokens))
        planner = Planner.of(inventory, self.config, self.budgets)
        return planner, planner.at(KVCacheSize(context, self.config.cache.num_seqs), may_offload=False)


def _choices(group_size: int | None, format: str | None, engine: str | None) -> list[Choice]:
    """All that the format and the engine allow, smallest first."""
    target = request_for(recipe_from_flags("W4A16"), format, engine, groups_are_stated=False).target
    if target.format == "gguf":
        all_steps = range(int(_MIN_GGUF_BITS * _STEPS_PER_BIT), 8 * _STEPS_PER_BIT + 1)
        return [*(Choice("W4A16", steps / _STEPS_PER_BIT) for steps in all_steps), Choice("Q8_0")]
    can_mix = target.format == "compressed-tensors" and str(engine).lower() != "lmdeploy"

    by_mean_bits = {}
    for bits in target.bits:
        if bits in (4, 8) or not can_mix:
            by_mean_bits[bits + 0.25] = Choice(f"W{bits}A16")  # a quarter of a bit allows for the scales
    if can_mix:
        scale_steps = _STEPS_PER_BIT // 4
        if group_size and group_size > 0:
            scale_steps = max(scale_steps, _STEPS_PER_BIT * _SCALE_BITS // group_size)
        min_steps = _STEPS_PER_BIT * min(target.bits) + scale_steps + 1
        for steps in range(min_steps, 8 * _STEPS_PER_BIT + 1):
            mean_bits = steps / _STEPS_PER_BIT
            # Near its size, W4A16 is offered instead: engines have their fastest kernels for it.
            if not 4.05 < mean_bits < 4.35:
                by_mean_bits[mean_bits] = Choice("W4A16", mean_bits)
    return [by_mean_bits[mean_bits] for mean_bits in sorted(by_mean_bits)]
