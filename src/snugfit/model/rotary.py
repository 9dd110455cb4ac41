"""The angles by which queries and keys are turned."""

from typing import Any

import torch
from torch import Tensor, nn

from snugfit.architectures.meta_model import MetaModel
from snugfit.kernels.interface import Span


class RotaryEmbedding:
    def __init__(self, module: nn.Module, config: Any, device: torch.device) -> None:
        self.module, self.device, rope = module, device, config.rope_parameters
        # Phi-3's long rope changes every angle once a sequence passes this length. It is then computed again.
        self.long_rope_threshold = (
            rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else None
        )
        # Gemma 3's sliding layers have angles of their own.
        self.layer_types = config.layer_types if "full_attention" in rope else [None] * config.num_hidden_layers

    def cos_sin(self, spans: list[tuple[Span, int]], kind: str | None) -> Any:
        """In float32, for spans with the whole length of their sequences."""
        if not self.long_rope_threshold:
            return self._at([position for span, _ in spans for position in range(span.start, span.end)], kind)
        # transformers would switch for the whole batch, so it is asked for each sequence, at its full length.
        each = [self._at([*range(span.start, span.end), length - 1], kind) for span, length in spans]
        return tuple(torch.cat([part[:, :-1] for part in parts], 1) for parts in zip(*each, strict=True))

    def _at(self, positions: list[int], kind: str | None) -> Any:
        like = torch.empty(0, dtype=torch.float32, device=self.device)
        return self.module(like, torch.tensor([positions], device=self.device), *filter(None, [kind]))


def frequency_divisors(meta_model: MetaModel) -> Tensor:
    """How much slower than plain rope each pair of a head turns."""
    scaled = type(meta_model.model.get_decoder().rotary_emb)(meta_model.config).inv_freq
    exponents = torch.arange(0, meta_model.head_dim, 2) / meta_model.head_dim
    return meta_model.config.rope_parameters["rope_theta"] ** -exponents / scaled
