"""Runs a model's own vision side, and takes what it hands to the language model."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPooling
from transformers.utils import ModelOutput

from snugfit.architectures.attention import WITH_TWO_WAY_MASKS, use_attention
from snugfit.architectures.meta_model import MetaModel
from snugfit.architectures.stubs import BlockList, Stub, arguments_of
from snugfit.architectures.tensors import tensors_in
from snugfit.architectures.tiles import split_tiles
from snugfit.model.devices import to_device
from snugfit.model.encoded_images import EncodedImages
from snugfit.model.handover import skip_block
from snugfit.model.loader import Loader, LookUp
from snugfit.utils.errors import InputError

IMAGE_TOKEN = -200  # in a list of tokens, the place of one image feature
# The language model makes these itself, for the step that the tokens are in.
_NOT_KEPT = ("attention_mask", "position_ids", "cache", "use_cache", "logits_to_keep")
# Of these outputs of a vision encoder, a model uses only the pooler's.
_PLAIN_OUTPUTS = {"pooler_output", "last_hidden_state", "hidden_states", "attentions"}


def language_model_of(model: Any, meta_model: MetaModel) -> nn.Module:
    """The module that holds the blocks, in a copy of the MetaModel's model."""
    return model.get_submodule(meta_model.blocks_name.rpartition(".")[0])


class ImageEncoder:
    """A copy of the model with its vision modules and no blocks. It reads embeddings from disk, so it needs no rank."""

    def __init__(self, loader: Loader) -> None:
        meta_model = loader.meta_model
        spec = meta_model.spec
        self.loader = loader
        head = meta_model.model.get_submodule(meta_model.head_name)
        loaded: dict[str, Any] = {meta_model.head_name: Stub(nn.Identity(), head)}
        for name in meta_model.outer_tables:
            num_rows = meta_model.entries[f"{name}.weight"].shape[0]
            loaded[name] = partial(_look_up_within, loader.lazy_table(name), num_rows)
        self.model = loader.model_without_blocks(vision=True, loaded=loaded)
        if not spec.general_reason:
            use_attention(self.model, WITH_TWO_WAY_MASKS, include=lambda name: not spec.is_vision(name))
        stubs = [Stub(partial(self._note_mask, index), block) for index, block in enumerate(meta_model.blocks)]
        self.model.set_submodule(meta_model.blocks_name, BlockList(stubs))
        language_model_of(self.model, meta_model).register_forward_pre_hook(self._note_arguments, with_kwargs=True)
        for module in {self.model, self.model.base_model}:
            if hasattr(module, "get_image_features"):
                module.get_image_features = partial(_features_by_tile, module.get_image_features)
        assert spec.vision
        self.vision = spec.vision
        self._arguments: dict[str, Any] = {}
        self._masks: dict[int, Tensor] = {}

    @torch.no_grad()
    def encode(self, inputs: Mapping[str, Any]) -> EncodedImages:
        """`inputs` are what transformers' processor gives for one run of tokens and the images in it."""
        loader = self.loader
        num_tokens = inputs["input_ids"].shape[1]
        # The real positions are given later. Without any, the model would work them out from this run alone.
        position_ids = torch.arange(num_tokens, device="cpu")[None]
        on_device = to_device({**inputs, "position_ids": position_ids}, loader.device, loader.dtype)
        try:
            with self._as_input_error():
                arguments_of(self.model, loader.meta_model.head_name, lambda: self.model(**on_device, use_cache=False))
            if self._masks and not self.vision.is_two_way:
                raise InputError("This model's image tokens see each other by a rule that snugfit cannot follow.")
            return EncodedImages(num_tokens, self._arguments, self._masks, self.vision.has_cross_attention)
        finally:
            self._arguments = {}
            self._masks = {}

    @torch.no_grad()
    def count_features(self, inputs: Mapping[str, Any]) -> list[int]:
        """For each image in `inputs`, which have no tokens."""
        on_device = to_device(dict(inputs), self.loader.device, self.loader.dtype)
        with self._as_input_error():
            features = self.model.get_image_features(**on_device, return_dict=True).pooler_output
        return [len(image) for image in features]

    @contextmanager
    def _as_input_error(self) -> Iterator[None]:
        """On a GPU, a RuntimeError may be a lack of memory or a misplaced tensor, and so is no fault of the input."""
        try:
            yield
        except (ValueError, TypeError, LookupError, AttributeError, RuntimeError) as error:
            if isinstance(error, RuntimeError) and self.loader.device.type != "cpu":
                raise
            raise InputError(f"The model cannot encode the image: {type(error).__name__}: {error!s:.300}") from error

    def _note_arguments(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._arguments = {"input_ids": None}
        for name, value in kwargs.items():
            if name not in _NOT_KEPT and any(True for _ in tensors_in(value)):
                self._arguments[name] = value

    def _note_mask(self, index: int, /, *args: Any, **kwargs: Any) -> Any:
        block = self.loader.meta_model.spec.blocks[index]
        for tensor in tensors_in([args, kwargs]):
            if tensor.ndim != 4 or tensor.shape[1:3] != (1, tensor.shape[3]) or self.vision.has_cross_attention:
                continue
            visible = tensor[0, 0] if tensor.dtype == torch.bool else tensor[0, 0] == 0  # the general path's is added
            if visible.triu(1).any():
                self._masks[index] = visible
        return skip_block(block, *args, **kwargs)


def _features_by_tile(get_image_features: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Encodes one tile at a time, since the activations of all of an image's tiles would not be small."""
    features = []
    tiles = split_tiles({**dict(enumerate(args)), **kwargs})
    for tile in tiles:
        output = get_image_features(*(tile[index] for index in range(len(args))), **{key: tile[key] for key in kwargs})
        if len(tiles) == 1:
            return output
        if not isinstance(output, ModelOutput) or output.keys() - _PLAIN_OUTPUTS:
            return get_image_features(*args, **kwargs)
        features.append(output["pooler_output"])
        del output
    if isinstance(features[0], Tensor):
        return BaseModelOutputWithPooling(pooler_output=torch.cat(features))
    return BaseModelOutputWithPooling(pooler_output=[image for tile in features for image in tile])


def _look_up_within(look_up: LookUp, num_rows: int, ids: Tensor) -> Tensor:
    """The original LLaVA has no row for its image token, whose embedding is replaced anyway."""
    return look_up(ids.clamp(max=num_rows - 1))
