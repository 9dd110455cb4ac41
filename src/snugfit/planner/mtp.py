"""Whether a checkpoint's multi-token prediction (MTP) layer drafts, and in what form it is loaded."""

from dataclasses import replace
from math import prod

from snugfit.config.constants import MTP_BITS
from snugfit.config.engine_config import EngineConfig
from snugfit.planner.inventory import EXPERT, Inventory, Part

NO_MEMORY = "no memory is left for it"


def may_want_mtp(config: EngineConfig, has_gpu: bool) -> bool:
    """Unasked, it drafts only where further tokens are cheap: on the native kernels."""
    scheduler = config.scheduler
    if config.draft_model:
        return False
    if scheduler.num_draft_tokens:
        return True
    is_native = not (has_gpu or config.model.dtype)
    return scheduler.auto_draft_tokens and is_native and scheduler.max_num_seqs > 1


def mtp_obstacle(inventory: Inventory, config: EngineConfig) -> str | None:
    spec = inventory.spec
    if not spec.can_rewind or (spec.has_state and config.model.dtype == "F32"):
        return "the model's state cannot be rewound"
    if spec.long_rope_threshold:
        return "the model has long RoPE"
    if any(parameter.is_adapter for part in (inventory.outer, *set(inventory.blocks)) for parameter in part.items):
        return "it was not trained with the adapters"
    return None


def as_loaded(layer: Inventory, main: Inventory) -> Inventory:
    """Beside a quantized model, a float layer is rounded. That can change only how often its drafts are accepted."""
    has_quantized_vocabulary = layer.embedding.scheme or (layer.head and layer.head.scheme)
    if main.schemes and not layer.schemes and not has_quantized_vocabulary:
        return layer.rounded_on_loading(MTP_BITS)
    return layer


def without_mtp(inventory: Inventory, reason: str | None) -> Inventory:
    return replace(inventory, draft=None, mtp_obstacle=reason)


def draft_step_share(inventory: Inventory) -> float:
    """The time of one draft token over that of a step of the model, by the weights that each reads."""
    head = 2 * prod(inventory.embedding.shape)  # it has about twice the bits of a block
    blocks = sum(map(_active_parameters, inventory.blocks))
    return (head + blocks / len(inventory.blocks)) / (head + blocks)


def _active_parameters(part: Part) -> float:
    moe = part.block.moe if part.block else None
    total = 0.0
    for parameter, count in part.items.items():
        share = moe.top_k / moe.num_experts if moe and parameter.role == EXPERT else 1
        total += share * count * prod(parameter.shape)
    return total
