"""The sizes of a model's largest image, from its image processor's output and the shapes of its vision encoder."""

import inspect
import math
from dataclasses import dataclass, replace
from typing import Any

from PIL import Image
from torch import Tensor, nn

from snugfit.architectures.processors import build_image_processor, image_options, image_settings
from snugfit.architectures.tiles import split_tiles
from snugfit.checkpoint.reader import Checkpoint
from snugfit.config.constants import MAX_IMAGE_ASPECT, MAX_IMAGE_SIDE

_CHANNELS = 3
_DEFAULT_PATCH_SIZE = 14
# A grid of 12 tiles, which is a common limit, is chosen only for the second.
_LARGE_SIZES = ((MAX_IMAGE_SIDE, MAX_IMAGE_SIDE), (MAX_IMAGE_SIDE, 3 * MAX_IMAGE_SIDE // 4))
# The config keys that say how many patches, along each side, become one token. A ratio is the inverse of that.
_POOLING_KEYS = (
    "spatial_merge_size",
    "merge_kernel_size",
    "scale_factor",
    "downsample_factor",
    "pooling_kernel_size",
    "downsample_ratio",
    "pixel_shuffle_ratio",
)
_TOKENS_PER_TILE_KEYS = ("mm_tokens_per_image", "vision_soft_tokens_per_image")
_MAX_TILES_KEYS = ("max_patches", "max_tiles", "max_num_tiles", "max_crops")


@dataclass(frozen=True)
class ImageSizes:
    pixel_elements: int
    patches_at_once: int  # that the vision encoder takes
    num_patches: int  # of all its tiles, with a class token for each
    num_tokens: int
    is_plain_batch: bool = False  # whether the encoder gets only [tiles, channels, height, width]


@dataclass(frozen=True)
class _Pixels:
    elements: int
    num_tiles: int = 1
    tiles_at_once: int = 1
    is_plain_batch: bool = False
    keeps_shape: bool = False  # whether its grid of patches follows the image's shape


def largest_image(model: Any, encoders: list[nn.Module], checkpoint: Checkpoint) -> ImageSizes:
    """Where the config does not say how patches are pooled, each counts as a token."""
    config = model.config
    patch_elements = _patch_elements(config, encoders)
    if _stated(config, "image_size") and getattr(config, "image_grid_pinpoints", None):
        return _largest_grid(config, patch_elements)
    settings = image_settings(checkpoint)
    pixels = _processed(model, checkpoint, settings) or _from_config(config, settings, patch_elements)

    if pixels.elements == pixels.num_tiles * patch_elements:  # what look like tiles are patches
        pixels = _Pixels(pixels.elements, keeps_shape=pixels.keeps_shape)

    patches_per_tile = pixels.elements // pixels.num_tiles // patch_elements
    tokens_per_tile = _stated(config, *_TOKENS_PER_TILE_KEYS) or math.ceil(patches_per_tile / _pooling(config))
    num_tokens = pixels.num_tiles * int(tokens_per_tile + _kept_class_tokens(config))
    if pixels.num_tiles > 1:  # special tokens name each tile, and end each row
        num_tokens += 2 * pixels.num_tiles + math.isqrt(pixels.num_tiles) + 2
    elif pixels.keeps_shape:  # a token may end each row, and two more enclose the image
        num_tokens += _max_rows(config, num_tokens) + 2
    elif _stated(config, "boi_token_index", "boi_token_id"):  # it begins the image, and another ends it
        num_tokens += 2
    return ImageSizes(
        pixel_elements=pixels.elements,
        patches_at_once=pixels.tiles_at_once * (patches_per_tile + 1),
        num_patches=pixels.num_tiles * (patches_per_tile + 1),
        num_tokens=num_tokens,
        is_plain_batch=pixels.is_plain_batch,
    )


def _max_rows(config: Any, num_tokens: int) -> int:
    """The rows of tokens in the narrowest image that has this many."""
    token_side = (_stated(config, "patch_size") or _DEFAULT_PATCH_SIZE) * math.sqrt(_pooling(config))
    return math.ceil(min(math.sqrt(num_tokens * MAX_IMAGE_ASPECT), MAX_IMAGE_SIDE / token_side))


def encoder_elements(config: Any, encoders: list[nn.Module], image: ImageSizes, text_hidden_size: int) -> int:
    """The peak of the activations, in an MLP of the vision encoder or in the projector."""
    lists = [module for encoder in encoders for module in encoder.modules() if isinstance(module, nn.ModuleList)]
    layers = max(lists, key=lambda layers: sum(map(Tensor.numel, layers.parameters())), default=nn.ModuleList())
    linears = [module for layer in layers for module in layer.modules() if isinstance(module, nn.Linear)]
    hidden_size = linears[0].in_features if linears else 0
    intermediate_size = max((linear.in_features for linear in linears), default=0)

    # A model that takes its features from an inner layer may keep the output of each.
    num_kept = len(layers) if hasattr(config, "vision_feature_layer") else 0
    per_patch = max(4 * intermediate_size, 3 * text_hidden_size // _pooling(config)) + (8 + num_kept) * hidden_size
    return image.patches_at_once * per_patch


def _processed(model: Any, checkpoint: Checkpoint, settings: dict[str, Any]) -> _Pixels | None:
    """Runs the image processor on blank images. They stay bytes, so that this is quick and takes little memory."""
    accepted = inspect.signature(model.forward).parameters
    found = []
    try:
        processor = build_image_processor(checkpoint, model.config, settings)
        options = image_options(checkpoint, model.config)
        options |= {"do_rescale": False, "do_normalize": False, "resample": Image.Resampling.NEAREST}
        for size in _LARGE_SIZES:
            output = processor([[Image.new("RGB", size)]], return_tensors="pt", **options)
            found.append(_pixels_in({name: value for name, value in output.items() if name in accepted}))
            del output
    except Exception:  # it needs torchvision, or is broken. The first image will be refused with the reason.
        return None
    pixels = max(found, key=lambda pixels: pixels.elements)
    pixels = replace(pixels, keeps_shape=len({each.elements for each in found}) > 1)
    patch_size = _stated(model.config, "patch_size")
    if settings or pixels.elements == pixels.num_tiles * _CHANNELS * patch_size**2:
        return pixels
    # The defaults of its class tell how it tiles, but not the size that this model takes.
    side = _stated(model.config, "image_size")
    if not side:
        return None
    return replace(pixels, elements=int(pixels.num_tiles * _CHANNELS * side**2))


def _pixels_in(inputs: dict[str, Any]) -> _Pixels:
    largest = max((value for value in inputs.values() if isinstance(value, Tensor)), key=Tensor.numel)
    # Tiles are [..., channels, height, width], or [tiles, patches, patch elements].
    num_tiles = largest.shape[: -3 if largest.ndim > 3 else -2].numel()
    tiles_at_once = max(1, num_tiles // len(split_tiles(inputs)))
    return _Pixels(largest.numel(), num_tiles, tiles_at_once, is_plain_batch=len(inputs) == 1 and largest.ndim == 4)


def _from_config(config: Any, settings: dict[str, Any], patch_elements: int) -> _Pixels:
    side = _stated(config, "image_size")
    if side:
        max_tiles = max(settings.get(key) or _stated(config, key) for key in _MAX_TILES_KEYS)
        num_tiles = 1 + int(max_tiles)  # with a thumbnail
        keeps_shape = "longest_edge" in str(settings.get("size"))
        return _Pixels(int(num_tiles * _CHANNELS * side**2), num_tiles, keeps_shape=keeps_shape)
    num_patches = _stated(config, *_TOKENS_PER_TILE_KEYS) * _pooling(config)
    patch_size = _stated(config, "patch_size") or _DEFAULT_PATCH_SIZE
    return _Pixels(
        int(num_patches or (MAX_IMAGE_SIDE // patch_size) ** 2) * patch_elements, keeps_shape=not num_patches
    )


def _largest_grid(config: Any, patch_elements: int) -> ImageSizes:
    """AnyRes: a thumbnail and a grid of tiles, all encoded at once, with a token at the end of each row of patches."""
    side = int(_stated(config, "image_size"))
    patches = _CHANNELS * side**2 // patch_elements
    per_side = math.isqrt(patches)
    grids = [(height // side, width // side) for height, width in config.image_grid_pinpoints]
    num_tiles = 1 + max(rows * columns for rows, columns in grids)
    grid_tokens = max(rows * per_side * (columns * per_side + 1) for rows, columns in grids)
    limit = str(getattr(config, "vision_aspect_ratio", "")).removeprefix("anyres_max_")
    if limit.isdigit():  # the features of a grid of more tiles than this are scaled down
        grid_tokens = min(grid_tokens, int(limit) * per_side * (per_side + 1))
    num_tokens = per_side**2 + _kept_class_tokens(config) + grid_tokens
    num_patches = num_tiles * (patches + 1)
    return ImageSizes(num_tiles * _CHANNELS * side**2, num_patches, num_patches, num_tokens)


def _patch_elements(config: Any, encoders: list[nn.Module]) -> int:
    """The inputs of the patch embedding, which may span two frames."""
    patch_size = int(_stated(config, "patch_size")) or _DEFAULT_PATCH_SIZE
    one_frame = _CHANNELS * patch_size**2
    for encoder in encoders:
        for module in encoder.modules():
            if isinstance(module, nn.Conv3d):
                return module.weight.shape[1:].numel()
    return one_frame


def _pooling(config: Any) -> int:
    factor = _stated(config, *_POOLING_KEYS) or 1
    return round(max(factor, 1 / factor) ** 2)


def _kept_class_tokens(config: Any) -> int:
    return 1 if getattr(config, "vision_feature_select_strategy", None) == "full" else 0


def _stated(config: Any, *keys: str) -> float:
    """The first of these numbers that the config or its vision section has, or 0. Of a pair it takes the larger."""
    for key in keys:
        for section in (getattr(config, "vision_config", None), config):
            value = getattr(section, key, None)
            if isinstance(value, list | tuple):
                value = max(value, default=0)
            if isinstance(value, int | float) and value > 0:
                return value
    return 0
