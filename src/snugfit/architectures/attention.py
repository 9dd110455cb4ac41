"""Hooks into transformers' attention: a function that hands each call to the module's handler, and masks as rules."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig
from transformers.masking_utils import eager_mask, sdpa_mask

# transformers' own attention, with its masks.
EAGER = "eager"
# Each attention module calls its handler, and no mask is made.
PACKED = "snugfit"
# The same, with masks whose rule `rule_of_mask` gives.
WITH_RULES = "snugfit_rules"
# The same, with a boolean mask only where some token sees a later one.
WITH_TWO_WAY_MASKS = "snugfit_two_way"

# Takes the query, key and value as [1, heads, tokens, dim], the mask and keywords. Returns [1, tokens, heads, dim].
Handler = Callable[..., Tensor]

_FAR = 2**17  # the position at which a mask that states no size is tried


class MaskRule(NamedTuple):
    """A causal mask, within a sliding window or a chunk if it has one."""

    window: int | None = None
    chunk: int | None = None

    def visible(self, queries: Tensor, keys: Tensor) -> Tensor:
        """Whether a query sees a key, for positions that broadcast together."""
        visible = keys <= queries
        if self.window:
            visible &= keys > queries - self.window
        if self.chunk:
            visible &= keys // self.chunk == queries // self.chunk
        return visible


def use_attention(root: nn.Module, implementation: str, include: Callable[[str], bool] = lambda name: True) -> None:
    """Changes the configs that the modules hold, so they must not be shared with a model that should keep its own."""
    for name, module in root.named_modules():
        config = vars(module).get("config")
        if isinstance(config, PreTrainedConfig) and include(name):
            config._attn_implementation_internal = implementation


def set_handler(module: nn.Module, handler: Handler) -> None:
    vars(module)["snugfit_handler"] = handler


def rule_of_mask(mask: object) -> MaskRule | None:
    """The rule is kept on the mask's storage, so that a view of the mask has it too."""
    return getattr(mask.untyped_storage(), "rule", None) if isinstance(mask, Tensor) else None


def _attention(module: Any, *args: Any, **kwargs: Any) -> tuple[Tensor, None]:
    return module.snugfit_handler(*args, **kwargs), None


def _mask_with_rule(*, mask_function: Callable[..., Tensor], local_size: int | None = None, **options: Any) -> Any:
    mask = eager_mask(mask_function=mask_function, **options)
    if mask is not None:
        vars(mask.untyped_storage())["rule"] = _rule_of(mask_function, local_size)
    return mask


class _LikeTheLastToken(TorchFunctionMode):
    """A mask may look up the kind of each token. Those beyond the dry pass are text, as its last one is."""

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function.__name__ == "__getitem__" and isinstance(args[1], tuple) and isinstance(args[1][-1], Tensor):
            tensor, index = args
            return tensor[(*index[:-1], index[-1].clamp(max=tensor.shape[len(index) - 1] - 1))]
        return function(*args, **(kwargs or {}))


def _rule_of(mask_function: Callable[..., Tensor], local_size: int | None) -> MaskRule | None:
    """Tries the mask far beyond the few tokens of a dry pass, where windows and chunks differ."""
    size = local_size or _FAR
    queries = torch.tensor([size - 1, size, 2 * size + size // 2], device="cpu")[:, None]
    keys = torch.arange(3 * size, device="cpu")
    zero = torch.zeros((), dtype=torch.long, device="cpu")
    with _LikeTheLastToken():
        visible = mask_function(zero, zero, queries, keys)
    for rule in (MaskRule(), MaskRule(window=local_size), MaskRule(chunk=local_size)):
        if bool((rule.visible(queries, keys) == visible).all()):
            return rule
    return None


def _two_way_mask(*, q_length: int, device: torch.device, **options: Any) -> Tensor | None:
    positions = torch.arange(q_length, device=device)
    zero = torch.zeros((), dtype=torch.long, device=device)
    sees_next = options["mask_function"](zero, zero, positions[:-1], positions[1:])
    if not sees_next.any():
        return None
    options |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    return sdpa_mask(q_length=q_length, device=device, **options)


for _name in (PACKED, WITH_RULES, WITH_TWO_WAY_MASKS):
    AttentionInterface.register(_name, _attention)
AttentionMaskInterface.register(WITH_RULES, _mask_with_rule)
AttentionMaskInterface.register(WITH_TWO_WAY_MASKS, _two_way_mask)
