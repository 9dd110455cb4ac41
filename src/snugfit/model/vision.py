"""From pictures to the features that stand in a prompt in place of tokens."""

import io
import math
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image, ImageOps
from torch import Tensor

from snugfit.checkpoint.llava import IMAGE_MARK
from snugfit.data.pictures import Elsewhere
from snugfit.errors import InputError
from snugfit.model.skeleton import Skeleton
from snugfit.placement.limits import LONGEST_IMAGE_SIDE, MOST_IMAGE_ASPECT
from snugfit.placement.shape import Tower, image_settings

IMAGE = -200  # in a list of tokens, the place of one image feature
MAX_PIXELS = 100_000_000
Picture = Image.Image | str | os.PathLike[str] | bytes
_TILED = {"idefics3": "Idefics3ImageProcessorPil", "smolvlm": "SmolVLMImageProcessorPil"}


def open_picture(picture: Picture, most_pixels: int = MAX_PIXELS) -> Image.Image:
    """No larger than any model uses, so that its processor takes little memory."""
    if isinstance(picture, Elsewhere):
        raise InputError(f"The image {picture:.200} is not fetched. Save it beside the data, and give its path.")
    try:
        if isinstance(picture, Image.Image):
            return _shrunk(picture)
        with Image.open(io.BytesIO(picture) if isinstance(picture, bytes) else picture) as image:
            if (excess := image.width * image.height / most_pixels) > 1:  # a JPEG can be decoded smaller
                factor = 2 ** math.ceil(math.log(excess, 4))
                image.draft(None, (max(1, image.width // factor), max(1, image.height // factor)))
            if image.width * image.height > most_pixels:
                raise ValueError(f"it has more than {most_pixels:,} pixels, the limit that --max-image-pixels sets")
            return ImageOps.exif_transpose(_shrunk(image))
    except (OSError, ValueError, SyntaxError, AttributeError, Image.DecompressionBombError) as error:
        name = f"of {len(picture):,} bytes" if isinstance(picture, bytes) else picture
        cause = "its format is not known" if isinstance(error, Image.UnidentifiedImageError) else error
        raise InputError(f"The image {name} cannot be read: {cause}.") from None


def _shrunk(image: Image.Image) -> Image.Image:
    if max(image.size) > MOST_IMAGE_ASPECT * min(image.size):
        raise ValueError(f"one side is more than {MOST_IMAGE_ASPECT} times the other")
    image = image if image.mode == "RGB" else image.convert("RGB")
    return ImageOps.contain(image, (LONGEST_IMAGE_SIDE,) * 2) if max(image.size) > LONGEST_IMAGE_SIDE else image


def image_processor(skeleton: Skeleton) -> Any:
    checkpoint, config = skeleton.checkpoint, skeleton.model.config
    folder = checkpoint.tower_folder or checkpoint.folder
    settings = image_settings(folder)
    if not settings:
        raise InputError(f"{folder} has no preprocessor_config.json, which says how to prepare an image.")
    settings = {key: value for key, value in settings.items() if not key.endswith(("_type", "_class"))}
    if config.model_type in _TILED:
        return getattr(transformers, _TILED[config.model_type])(**settings)
    if config.model_type == "llava_next":
        return transformers.LlavaNextImageProcessorPil(
            **settings | {"image_grid_pinpoints": config.image_grid_pinpoints}
        )
    if checkpoint.tower_folder:
        settings["do_pad"] = checkpoint.stored_config.get("image_aspect_ratio") == "pad"
    return transformers.LlavaImageProcessorPil(**settings)


class Eyes:
    def __init__(self, skeleton: Skeleton) -> None:
        self.skeleton, self.processor = skeleton, image_processor(skeleton)
        self.is_tiled = skeleton.model.config.model_type in _TILED

    def prepare(self, picture: Picture) -> Mapping[str, Any]:
        tiling = {"return_row_col_info": True} if self.is_tiled else {}
        return self.processor([open_picture(picture)], return_tensors="pt", **tiling)

    def features(self, model: Any, prepared: Mapping[str, Any], device: torch.device, dtype: torch.dtype) -> Tensor:
        return torch.cat(image_features(model, prepared["pixel_values"].to(device, dtype), prepared.get("image_sizes")))

    def place(
        self, tokens: list[int], pictures: list[Mapping[str, Any]], encode: Callable[[str], list[int]]
    ) -> list[int]:
        """`tokens` has one IMAGE for each prepared picture. The result has one for each feature."""
        layouts = (self._layout(prepared, encode) for prepared in pictures)
        return [new for token in tokens for new in (next(layouts) if token == IMAGE else [token])]

    def _layout(self, prepared: Mapping[str, Any], encode: Callable[[str], list[int]]) -> list[int]:
        model = self.skeleton.model
        if not self.is_tiled:  # the tower without its weights gives the count at no cost
            return [IMAGE] * len(self.features(model, prepared, torch.device("meta"), self.skeleton.dtype))
        rows, columns = int(prepared["rows"][0][0]), int(prepared["cols"][0][0])
        fence, tile = "<fake_token_around_image>", IMAGE_MARK * model.base_model.image_seq_len
        lines = ["".join(f"{fence}<row_{r + 1}_col_{c + 1}>{tile}" for c in range(columns)) for r in range(rows)]
        text = "".join(f"{line}\n" for line in lines) + "\n" * bool(lines) + f"{fence}<global-img>{tile}{fence}"
        return [IMAGE if token == model.config.image_token_id else token for token in encode(text)]


def image_features(model: Any, pixel_values: Tensor, image_sizes: Tensor | None) -> list[Tensor]:
    """[features, hidden size] for each image, or for each tile where the prompt names the tiles."""

    def features(*inputs: Tensor) -> list[Tensor]:
        return list(model.base_model.get_image_features(*inputs, return_dict=True).pooler_output)

    if model.config.model_type in _TILED:  # one at a time: seventeen tiles' activations would not be small
        tiles = pixel_values.flatten(0, 1)
        return [features(tile[None, None])[0].flatten(0, -2) for tile in tiles if tile.any()]
    if model.config.model_type != "llava_next":
        return features(pixel_values)
    if image_sizes is None:
        raise InputError("LLaVA-NeXT needs image_sizes with pixel_values.")
    return features(pixel_values, image_sizes)


def blank_picture(tower: Tower, config: Any) -> tuple[Tensor, Tensor | None]:
    """The pixel values and sizes of the smallest picture, for a warm-up."""
    tiles, sizes = [1], None
    if config.model_type == "llava_next":
        height, width = min(config.image_grid_pinpoints, key=math.prod)
        tiles, sizes = [1, 1 + height * width // tower.side**2], torch.tensor([[height, width]], device="cpu")
    elif config.model_type in _TILED:
        tiles = [1, 1]
    return torch.ones(*tiles, 3, tower.side, tower.side, device="cpu"), sizes


def place_features(tokens: list[int], mark: int, features: list[Tensor]) -> tuple[list[int], Tensor]:
    """`tokens` has a mark for each image, or already one for each feature."""
    marks, counts = sum(token in (mark, IMAGE) for token in tokens), [len(image) for image in features]
    if marks not in (len(counts), sum(counts)):
        raise InputError(f"The prompt marks {marks} places for images, and there are {len(counts)} images.")
    sizes = iter(counts if marks == len(counts) else [1] * marks)
    placed = [new for token in tokens for new in ([IMAGE] * next(sizes) if token in (mark, IMAGE) else [token])]
    return placed, torch.cat(features)


def save_processor(skeleton: Skeleton, tokenizer: Any, folder: Path) -> None:
    """The files that transformers and vLLM need to prepare a prompt, which the original LLaVA layout lacks."""
    config = skeleton.model.config
    processor = transformers.LlavaNextProcessor if config.model_type == "llava_next" else transformers.LlavaProcessor
    images = image_processor(skeleton)
    processor(
        image_processor=images,
        tokenizer=tokenizer,
        chat_template=tokenizer.chat_template,
        patch_size=config.vision_config.patch_size,
        vision_feature_select_strategy=config.vision_feature_select_strategy,
        num_additional_image_tokens=1,  # CLIP's class token
    ).save_pretrained(folder)
    images.save_pretrained(folder)
