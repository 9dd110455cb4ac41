"""Computes RoPE cos and sin with the model's rotary embedding module."""

from typing import Any

import torch
from torch import Tensor, nn

from snugfit.architectures.meta_model import MetaModel
from snugfit.kernels.interface import Span


class RotaryEmbedding:
    def __init__(self, module: nn.Module, config: Any, long_rope_threshold: int | None, device: torch.device) -> None:
        self.module = module
        self.device = device
        # Phi-3's long RoPE changes every frequency once a sequence passes this length. The engine then recomputes it.
        self.long_rope_threshold = long_rope_threshold
        # Gemma 3 has separate RoPE parameters for its sliding and its full layers.
        is_per_layer_type = "full_attention" in config.rope_parameters
        self.layer_types = config.layer_types if is_per_layer_type else [None] * config.num_hidden_layers

    def cos_sin(self, spans: list[tuple[Span, int]], layer_type: str | None) -> Any:
        """Returns float32 cos and sin for the spans' positions. Each span comes with the length of its sequence."""
        if not self.long_rope_threshold:
            positions = [position for span, _ in spans for position in range(span.start, span.end)]
            return self._at(positions, layer_type)

        # transformers would switch frequencies for the whole batch, so it is called once for each sequence.
        # The sequence's last position is appended to select the frequencies, and dropped from the result.
        cos_parts = []
        sin_parts = []
        for span, seq_len in spans:
            cos, sin = self._at([*range(span.start, span.end), seq_len - 1], layer_type)
            cos_parts.append(cos[:, :-1])
            sin_parts.append(sin[:, :-1])
        return torch.cat(cos_parts, 1), torch.cat(sin_parts, 1)

    def _at(self, positions: list[int], layer_type: str | None) -> Any:
        like = torch.empty(0, dtype=torch.float32, device=self.device)  # the module reads only its dtype and device
        position_ids = torch.tensor([positions], device=self.device)
        if layer_type:
            return self.module(like, position_ids, layer_type)
        return self.module(like, position_ids)


def frequency_divisors(meta_model: MetaModel) -> Tensor:
    """Returns the factor by which RoPE scaling divides each of a head's frequencies."""
    rotary_class = type(meta_model.model.get_decoder().rotary_emb)
    scaled = rotary_class(meta_model.config).inv_freq
    exponents = torch.arange(0, meta_model.head_dim, 2) / meta_model.head_dim
    unscaled = meta_model.config.rope_parameters["rope_theta"] ** -exponents
    return unscaled / scaled
