"""`--fit`: the most bits with which a model runs on a given machine, with nothing offloaded."""

import logging
import os
from bisect import bisect_left
from dataclasses import dataclass, replace

from snugfit.config.engine_config import (
    EngineConfig,
)
from snugfit.config.presets import chosen_scheme
from snugfit.planner.budgets import stated_budgets
from snugfit.planner.costs import KVCacheSize
from snugfit.planner.inventory import Inventory, inventory_of
from snugfit.planner.planner import Placement, Planner
from snugfit.planner.report import Plan, shortage
from snugfit.utils.errors import DoesNotFitError

log = logging.getLogger(__name__)

_DEFAULT_CONTEXT = 4096
_MARGIN = 0.05  # bits: mixed widths make some blocks larger than the mean


@dataclass(frozen=True)
class Choice:
    scheme: str
    bits: float | None = None

    def __str__(self) -> str:
        return f"mixed widths of {self.bits} bits a weight" if self.bits else self.scheme


class Fit:
    def __init__(self, config: EngineConfig) -> None:
        self.config, self.budgets = config, stated_budgets(config.device, config.parallel.world_size)
        if (
            config.device.gpu_memory and config.device.cpu_memory is None and self.budgets[0].gpus
        ):  # perhaps another machine's
            self.budgets = [replace(budget, cpu=0, disk=0) for budget in self.budgets]

    def choose(
        self, model: str | os.PathLike[str], group_size: int | None, widths: tuple[int, ...], mixes: bool
    ) -> Choice:
        """`widths` are those that the format holds, and `mixes` whether each layer may have its own."""
        inventory = inventory_of(model)

        def planned(choice: Choice) -> tuple[Planner, Placement]:
            return self._planned(
                inventory.in_scheme(chosen_scheme(choice.scheme, group_size)[1], choice.bits and choice.bits + _MARGIN)
            )

        choices = {bits + 0.25: Choice(f"W{bits}A16") for bits in widths if bits in (4, 8) or not mixes}
        if mixes:  # above 4 bits, a mix is worth its while once it can afford finer groups
            least = 20 * min(widths) + 1 + max(5, 320 // group_size if group_size and group_size > 0 else 0)
            means = (twentieths / 20 for twentieths in range(least, 161))
            choices |= {bits: Choice("W4A16", bits) for bits in means if not 4.05 < bits < 4.35}
        ordered = [choices[bits] for bits in sorted(choices)]
        if count := bisect_left(ordered, True, key=lambda choice: not planned(choice)[1].fits):
            context = planned(best := ordered[count - 1])[1].cache_size.max_model_len
            log.warning(
                "--fit chose %s, the most that runs with a context of %s and nothing offloaded.", best, f"{context:,}"
            )
            return best
        plan = Plan._of(*planned(ordered[0]))
        raise DoesNotFitError(f"No width fits without offload, not even {ordered[0]}.\n{shortage(plan)}")

    def check(self, written: str | os.PathLike[str]) -> None:
        planner, placement = self._planned(inventory_of(written))
        if not placement.fits:
            log.warning("The widths came out unevenly. %s", shortage(Plan._of(planner, placement)))

    def _planned(self, inventory: Inventory) -> tuple[Planner, Placement]:
        shape, config = inventory.spec, self.config
        context = config.cache.max_model_len or min(shape.max_model_len, max(_DEFAULT_CONTEXT, 2 * shape.image_tokens))
        planner = Planner.of(inventory, config, self.budgets)
        return planner, planner.at(KVCacheSize(context, config.cache.num_seqs), may_offload=False)
