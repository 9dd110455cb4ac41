"""Opening images, within limits that keep their memory small."""

import io
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from snugfit.config.constants import MAX_IMAGE_ASPECT, MAX_IMAGE_SIDE
from snugfit.data.images import Elsewhere
from snugfit.utils.errors import InputError

ImageSource = Image.Image | str | os.PathLike[str] | bytes
MAX_PIXELS = 100_000_000
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")  # some others start a program


def read_image(source: ImageSource) -> ImageSource:
    """As something that will not change."""
    with _named(source):
        if isinstance(source, Image.Image):
            return open_image(source).copy()
        if not isinstance(source, bytes):
            image_size(source, MAX_PIXELS)  # so that only an image is read whole, and errors name its file
        return source if isinstance(source, bytes) else Path(source).read_bytes()


def open_image(source: ImageSource, max_pixels: int = MAX_PIXELS) -> Image.Image:
    """No larger than any model uses."""
    with _opened(source, max_pixels) as image:
        size, colours = _shrunk(image.size), _in_colour(image)
        small = colours if size == image.size else colours.resize(size, Image.Resampling.BICUBIC)
        return small if image is source else ImageOps.exif_transpose(small)


def image_size(source: ImageSource, max_pixels: int) -> tuple[int, int]:
    """The width and height that `open_image` will give, from the header alone."""
    with _opened(source, max_pixels) as image:
        # PNG's own getexif would decode it.
        is_turned = image is not source and Image.Image.getexif(image).get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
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
def _opened(source: ImageSource, max_pixels: int) -> Iterator[Image.Image]:
    with _named(source):
        if isinstance(source, Image.Image):
            yield source
            return
        with Image.open(io.BytesIO(source) if isinstance(source, bytes) else source, formats=_FORMATS) as image:
            if (excess := image.width * image.height / max_pixels) > 1:  # a JPEG can be decoded smaller
                factor = 2 ** math.ceil(math.log(excess, 4))
                if not image.info.get("progressive"):  # that kind is held whole all the same
                    image.draft(None, (max(1, image.width // factor), max(1, image.height // factor)))
            if image.width * image.height > max_pixels:
                raise ValueError(f"it has more than {max_pixels:,} pixels, the limit that --max-image-pixels sets")
            yield image


@contextmanager
def _named(source: ImageSource) -> Iterator[None]:
    if isinstance(source, Elsewhere):
        raise InputError(f"The image {source:.200} is not fetched. Save it beside the data, and give its path.")
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # a damaged file raises whatever its decoder meets
        name = f"of {len(source):,} bytes" if isinstance(source, bytes) else source
        cause = f"it is not {', '.join(_FORMATS)}" if isinstance(error, UnidentifiedImageError) else error
        raise InputError(f"The image {name} cannot be read: {cause}.") from None


def _shrunk(size: tuple[int, int]) -> tuple[int, int]:
    if max(size) > MAX_IMAGE_ASPECT * min(size):
        raise ValueError(f"one side is more than {MAX_IMAGE_ASPECT} times the other")
    factor = min(1, MAX_IMAGE_SIDE / max(size))
    return round(size[0] * factor), round(size[1] * factor)
