"""Describes each call of transformers' attention function, if it is one that the kernels compute."""

import sys
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from snugfit.architectures.attention import WITH_RULES, MaskRule, rule_of_mask, set_handler, use_attention
from snugfit.architectures.dry_pass.caching import TOLERANCE, Unsupported
from snugfit.architectures.dry_pass.trace import is_close
from snugfit.architectures.spec import AttentionSpec, MLASpec

_LARGE_SCORES = 40.0  # a soft cap changes these
_POSITION_KEYWORDS = ("position_ids", "cache_position")  # transformers passes them on, and attention ignores them


def attend(spec: AttentionSpec, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None) -> Tensor:
    """What the kernels compute for the last tokens of a sequence, with a handler's shapes."""
    queries_per_kv = query.shape[1] // key.shape[1]
    key = key.repeat_interleave(queries_per_kv, 1)
    value = value.repeat_interleave(queries_per_kv, 1)
    scores = query @ key.mT * spec.scale
    if spec.softcap:
        scores = torch.tanh(scores / spec.softcap) * spec.softcap
    positions = torch.arange(key.shape[2], device=key.device)
    visible = MaskRule(spec.window, spec.chunk).visible(positions[-query.shape[2] :, None], positions)
    scores = scores.masked_fill(~visible, -torch.inf)
    log_total = scores.logsumexp(-1, keepdim=True)
    if sinks is not None:
        log_total = torch.logaddexp(log_total, sinks.view(1, -1, 1, 1))
    return ((scores - log_total).exp() @ value).transpose(1, 2).contiguous()


def describe_attentions(model: Any, ids: Tensor, blocks_name: str) -> dict[str, AttentionSpec]:
    """Returns the spec of each attention module, by its name in the model. Raises Unsupported if one has none."""
    observer = _Observer(blocks_name)
    use_attention(model, WITH_RULES)
    for name, module in model.named_modules():
        set_handler(module, partial(observer.observe, name, module))
        if hasattr(module, "expand_kv"):
            module.expand_kv = partial(observer.expand_kv, name, module.expand_kv)
    model(input_ids=ids, use_cache=False)
    return observer.specs


class _Observer:
    def __init__(self, blocks_name: str) -> None:
        self.prefix = f"{blocks_name}."
        self.specs: dict[str, AttentionSpec] = {}
        self._calls: list[tuple[int, AttentionSpec, Tensor, Tensor]] = []  # with the block, the keys and the values
        self._latents: dict[str, tuple[Any, ...]] = {}  # what MLA expanded its keys and values from

    def expand_kv(self, name: str, expand: Any, *args: Any, **kwargs: Any) -> Any:
        if not kwargs:
            self._latents[name] = args
        return expand(*args, **kwargs)

    def observe(
        self, name: str, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
    ) -> Tensor:
        if not name.startswith(self.prefix):
            raise Unsupported("it has attention outside its blocks")
        if name in self.specs:
            raise Unsupported("an attention module runs more than once for a token")
        index, _, name_in_block = name.removeprefix(self.prefix).partition(".")
        mask = args[0] if args else kwargs.pop("attention_mask", None)
        spec = _describe(name_in_block, query, key, value, mask, kwargs)
        _check_against_eager(spec, module, query, key, value, mask, kwargs)

        spec = replace(spec, kv_source=self._kv_source(spec, key, value))
        self._calls.append((int(index), spec, key, value))
        self.specs[name] = replace(spec, mla=_mla_of(module, self._latents.get(name, ()), key, value))
        return attend(spec, query, key, value, kwargs.get("s_aux"))

    def _kv_source(self, spec: AttentionSpec, key: Tensor, value: Tensor) -> int | None:
        """The first block that had these very keys and values, and keeps as many of them as `spec` needs."""
        for index, other, other_key, other_value in self._calls:
            if other_key is key and other_value is value and (other.name, other.reach) == (spec.name, spec.reach):
                return index
        return None


def _describe(name: str, query: Tensor, key: Tensor, value: Tensor, mask: Any, kwargs: dict[str, Any]) -> AttentionSpec:
    for keyword, argument in kwargs.items():
        if isinstance(argument, Tensor) and keyword not in ("s_aux", *_POSITION_KEYWORDS):
            raise Unsupported(f"its attention takes `{keyword}`")
    rule = rule_of_mask(mask)
    if rule is None:
        raise Unsupported("its attention has a mask of its own")
    batch_size, num_heads, num_tokens, head_dim = query.shape
    if batch_size != 1 or key.shape[2] != num_tokens or value.shape[-1] > head_dim or key.shape[1] != value.shape[1]:
        raise Unsupported("its keys and values have a shape that pages do not hold")
    return AttentionSpec(
        name=name,
        num_heads=num_heads,
        num_kv_heads=key.shape[1],
        head_dim=head_dim,
        value_dim=value.shape[-1],
        scale=float(kwargs.get("scaling") or head_dim**-0.5),
        window=rule.window,
        chunk=rule.chunk,
        softcap=kwargs.get("softcap"),
        has_sinks=kwargs.get("s_aux") is not None,
    )


def _check_against_eager(
    spec: AttentionSpec, module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, kwargs: dict[str, Any]
) -> None:
    """The model's own function may do more than its keywords say. Small scores show sinks, and large ones a cap."""
    eager = getattr(sys.modules[type(module).__module__], "eager_attention_forward", None)
    if eager is None:
        raise Unsupported("it has no eager attention to compare with")
    typical_score = (query[:, :1] @ key[:, :1].mT).abs().mean().clamp(min=1e-6) * spec.scale
    for score in (1.0, _LARGE_SCORES):
        scaled_query = query * (score / typical_score)
        expected, _ = eager(module, scaled_query, key, value, mask, **kwargs)
        actual = attend(spec, scaled_query, key, value, kwargs.get("s_aux"))
        if not is_close(actual.flatten(), expected.flatten(), TOLERANCE):
            raise Unsupported("its attention is no plain softmax")


def _mla_of(module: Any, latents: tuple[Any, ...], key: Tensor, value: Tensor) -> MLASpec | None:
    """MLA's cache can stay compressed if kv_b_proj alone makes the keys and values from it."""
    layer = getattr(module, "kv_b_proj", None)
    if len(latents) != 2 or type(layer) is not nn.Linear or layer.bias is not None:
        return None
    latent, key_rope = latents
    _, num_heads, num_tokens, _ = key.shape
    if latent.shape[:3] != (1, 1, num_tokens) or key_rope.shape[:3] != (1, 1, num_tokens):
        return None
    expanded = layer(latent).view(1, num_tokens, num_heads, -1).transpose(1, 2)
    value_dim = value.shape[-1]
    expected_key = torch.cat([expanded[..., :-value_dim], key_rope.expand(-1, num_heads, -1, -1)], -1)
    if is_close(key, expected_key, TOLERANCE) and is_close(value, expanded[..., -value_dim:], TOLERANCE):
        return MLASpec(kv_lora_rank=latent.shape[-1], qk_rope_head_dim=key_rope.shape[-1])
    return None
