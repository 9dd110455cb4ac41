"""Runs a model's own vision side, and takes what it hands to the language model."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from snugfit.architectures.attention import WITH_TWO_WAY_MASKS, use_attention
from snugfit.architectures.meta_model import MetaModel
from snugfit.architectures.stubs import BlockList, Stub, arguments_of
from snugfit.architectures.tensors import tensors_in
from snugfit.model.devices import to_device
from snugfit.model.encoded_images import EncodedImages
from snugfit.model.handover import skip_block
from snugfit.model.loader import Loader, LookUp

IMAGE_TOKEN = -200  # in a list of tokens, the place of one image feature
# The language model makes these itself, for the step that the tokens are in.
_NOT_KEPT = ("attention_mask", "position_ids", "cache", "use_cache", "logits_to_keep")


def language_model_of(model: Any, meta_model: MetaModel) -> nn.Module:
    """The module that holds the blocks, in a copy of the MetaModel's model."""
    return model.get_submodule(meta_model.blocks_name.rpartition(".")[0])


class ImageEncoder:
    """A copy of the model with its vision modules and no blocks. It reads embeddings from disk, so it needs no rank."""

    def __init__(self, loader: Loader) -> None:
        meta_model = loader.meta_model
        spec = meta_model.spec
        self.loader = loader
        loaded: dict[str, Any] = {meta_model.head_name: nn.Identity()}
        for name in meta_model.outer_tables:
            num_rows = meta_model.entries[f"{name}.weight"].shape[0]
            loaded[name] = partial(_look_up_within, loader.lazy_table(name), num_rows)
        self.model = loader.model_without_blocks(vision=True, loaded=loaded)
        use_attention(self.model, WITH_TWO_WAY_MASKS, include=lambda name: not spec.is_vision(name))
        stubs = [Stub(partial(self._note_mask, index), block) for index, block in enumerate(meta_model.blocks)]
        self.model.set_submodule(meta_model.blocks_name, BlockList(stubs))
        language_model_of(self.model, meta_model).register_forward_pre_hook(self._note_arguments, with_kwargs=True)
        self._arguments: dict[str, Any] = {}
        self._masks: dict[int, Tensor] = {}

    @torch.no_grad()
    def encode(self, inputs: Mapping[str, Any]) -> EncodedImages:
        """`inputs` are what transformers' processor gives for one run of tokens and the images in it."""
        loader = self.loader
        on_device = to_device(dict(inputs), loader.device, loader.dtype)
        arguments_of(self.model, loader.meta_model.head_name, lambda: self.model(**on_device, use_cache=False))
        encoded = EncodedImages(inputs["input_ids"].shape[1], self._arguments, self._masks)
        self._arguments = {}
        self._masks = {}
        return encoded

    def _note_arguments(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._arguments = {"input_ids": None}
        for name, value in kwargs.items():
            if name not in _NOT_KEPT and any(True for _ in tensors_in(value)):
                self._arguments[name] = value

    def _note_mask(self, index: int, /, *args: Any, **kwargs: Any) -> Any:
        for tensor in tensors_in([args, kwargs]):
            if tensor.ndim == 4 and tensor.dtype == torch.bool:
                self._masks[index] = tensor[0, 0]
        return skip_block(self.loader.meta_model.spec.blocks[index], *args, **kwargs)


def _look_up_within(look_up: LookUp, num_rows: int, ids: Tensor) -> Tensor:
    """The original LLaVA has no row for its image token, whose embedding is replaced anyway."""
    return look_up(ids.clamp(max=num_rows - 1))
