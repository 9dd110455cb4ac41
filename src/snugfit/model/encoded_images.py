"""What a model's vision side hands its language model for a run of tokens."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from snugfit.architectures.tensors import map_tensors, slice_tokens, tensors_in, token_dim


@dataclass(frozen=True)
class EncodedImages:
    num_tokens: int
    arguments: dict[str, Any]  # of the language model: the embeddings, and such as DeepStack's features
    # For each block in which these tokens see later ones: which of the run's tokens so far each sees.
    two_way_masks: dict[int, Tensor]
    is_cross_attention: bool = False

    @property
    def num_cross_keys(self) -> int:
        if not self.is_cross_attention:
            return 0
        return max((mask.shape[-1] for mask in tensors_in(self.arguments) if mask.ndim == 4), default=0)

    def step_end(self, end: int) -> int:
        """The first place from `end` on at which a step may stop: no token before it sees one after it."""
        while self.two_way_masks and end < self.num_tokens:
            seen = max(int(mask[:end].any(0).nonzero().max()) + 1 for mask in self.two_way_masks.values())
            if seen <= end:
                break
            end = seen
        return end

    def part(self, tokens: range) -> "EncodedImages":
        """It must stop where a step may."""
        if self.is_cross_attention:
            return self._cross_attention_part(tokens)
        if len(tokens) == self.num_tokens:
            return self
        masks = {}
        for index, mask in self.two_way_masks.items():
            num_keys = mask.shape[1] - (self.num_tokens - tokens.stop)
            masks[index] = mask[tokens.start : tokens.stop, :num_keys]
        arguments = {name: self._slice(value, tokens) for name, value in self.arguments.items()}
        return EncodedImages(len(tokens), arguments, masks)

    def _cross_attention_part(self, tokens: range) -> "EncodedImages":
        """Tokens after the prompt see the images that its last token sees. The first step caches their states."""
        arguments = {}
        for name, value in self.arguments.items():
            if name == "input_ids":
                continue
            if value.shape[:3] == (1, 1, self.num_tokens):  # a mask
                rows = torch.arange(tokens.start, tokens.stop, device=value.device).clamp(max=self.num_tokens - 1)
                arguments[name] = value[:, :, rows]
            elif tokens.start == 0:
                arguments[name] = value
        return EncodedImages(len(tokens), arguments, {}, is_cross_attention=True)

    def _slice(self, value: Any, tokens: range) -> Any:
        """A tensor has a row for each token, or one for each token that a boolean argument marks as an image's."""
        marks = [mask.flatten() for mask in tensors_in(self.arguments) if self._marks_tokens(mask)]

        def narrow(tensor: Tensor) -> Tensor:
            if token_dim(tensor, self.num_tokens) is None:
                for is_marked in marks:
                    if tensor.shape[:1] == (int(is_marked.sum()),):
                        return tensor[int(is_marked[: tokens.start].sum()) : int(is_marked[: tokens.stop].sum())]
            return slice_tokens(tensor, tokens, self.num_tokens)

        return map_tensors(narrow, value)

    def _marks_tokens(self, tensor: Tensor) -> bool:
        return not tensor.is_floating_point() and tensor.itemsize == 1 and tensor.numel() == self.num_tokens
