"""Opening pictures, within limits that keep their memory small."""

import io
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from snugfit.config.constants import LONGEST_IMAGE_SIDE, MOST_IMAGE_ASPECT
from snugfit.data.images import Elsewhere
from snugfit.utils.errors import InputError

Picture = Image.Image | str | os.PathLike[str] | bytes
MAX_PIXELS = 100_000_000
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")  # some others start a program


def read_picture(picture: Picture) -> Picture:
    """As something that will not change."""
    with _named(picture):
        if isinstance(picture, Image.Image):
            return open_picture(picture).copy()
        if not isinstance(picture, bytes):
            picture_size(picture, MAX_PIXELS)  # so that only a picture is read whole, and errors name its file
        return picture if isinstance(picture, bytes) else Path(picture).read_bytes()


def open_picture(picture: Picture, most_pixels: int = MAX_PIXELS) -> Image.Image:
    """No larger than any model uses."""
    with _opened(picture, most_pixels) as image:
        size, colours = _shrunk(image.size), _in_colour(image)
        small = colours if size == image.size else colours.resize(size, Image.Resampling.BICUBIC)
        return small if image is picture else ImageOps.exif_transpose(small)


def picture_size(picture: Picture, most_pixels: int) -> tuple[int, int]:
    """The width and height that `open_picture` will give, from the header alone."""
    with _opened(picture, most_pixels) as image:
        # PNG's own getexif would decode it.
        is_turned = image is not picture and Image.Image.getexif(image).get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        width, height = _shrunk(image.size)
        return (height, width) if is_turned and image.format != "TIFF" else (width, height)


def _in_colour(image: Image.Image) -> Image.Image:
    """As a page shows it. PIL alone would make what is transparent black, and 16-bit greys white."""
    if image.mode.startswith("I;16"):
        return image.convert("I").point(lambda level: level / 257).convert("RGB")
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    layer, white = (
        image if image.mode in ("RGBA", "LA") else image.convert("RGBA"),
        Image.new("RGB", image.size, "white"),
    )
    white.paste(layer, mask=layer)
    white.info = {key: value for key, value in image.info.items() if key != "transparency"}
    return white


@contextmanager
def _opened(picture: Picture, most_pixels: int) -> Iterator[Image.Image]:
    with _named(picture):
        if isinstance(picture, Image.Image):
            yield picture
            return
        with Image.open(io.BytesIO(picture) if isinstance(picture, bytes) else picture, formats=_FORMATS) as image:
            if (excess := image.width * image.height / most_pixels) > 1:  # a JPEG can be decoded smaller
                factor = 2 ** math.ceil(math.log(excess, 4))
                if not image.info.get("progressive"):  # that kind is held whole all the same
                    image.draft(None, (max(1, image.width // factor), max(1, image.height // factor)))
            if image.width * image.height > most_pixels:
                raise ValueError(f"it has more than {most_pixels:,} pixels, the limit that --max-image-pixels sets")
            yield image


@contextmanager
def _named(picture: Picture) -> Iterator[None]:
    if isinstance(picture, Elsewhere):
        raise InputError(f"The image {picture:.200} is not fetched. Save it beside the data, and give its path.")
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # a damaged file raises whatever its decoder meets
        name = f"of {len(picture):,} bytes" if isinstance(picture, bytes) else picture
        cause = f"it is not {', '.join(_FORMATS)}" if isinstance(error, UnidentifiedImageError) else error
        raise InputError(f"The image {name} cannot be read: {cause}.") from None


def _shrunk(size: tuple[int, int]) -> tuple[int, int]:
    if max(size) > MOST_IMAGE_ASPECT * min(size):
        raise ValueError(f"one side is more than {MOST_IMAGE_ASPECT} times the other")
    factor = min(1, LONGEST_IMAGE_SIDE / max(size))
    return round(size[0] * factor), round(size[1] * factor)
