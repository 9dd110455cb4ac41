"""Opens images, within limits that keep their memory small."""

import io
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from snugfit.config.constants import MAX_IMAGE_ASPECT, MAX_IMAGE_SIDE
from snugfit.data.images import UnavailableImage
from snugfit.utils.errors import InputError

ImageSource = Image.Image | str | os.PathLike[str] | bytes
MAX_PIXELS = 100_000_000
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")  # PIL reads some others by starting a program
_SIDEWAYS_ORIENTATIONS = (5, 6, 7, 8)  # the EXIF orientations that swap width and height


def read_image(source: ImageSource) -> ImageSource:
    """Returns a snapshot that the caller can no longer change: a copy of a PIL image, or a file's bytes."""
    with _as_input_error(source):
        if isinstance(source, Image.Image):
            return open_image(source).copy()
        if isinstance(source, bytes):
            return source
        image_size(source, MAX_PIXELS)  # so that only an image is read whole, and errors name its file
        return Path(source).read_bytes()


def open_image(source: ImageSource, max_pixels: int = MAX_PIXELS) -> Image.Image:
    """Returns an upright RGB image, scaled down if it is larger than any model uses."""
    with _opened(source, max_pixels) as image:
        size = _limited_size(image.size)
        rgb = _to_rgb(image)
        resized = rgb if size == image.size else rgb.resize(size, Image.Resampling.BICUBIC)
        return resized if image is source else ImageOps.exif_transpose(resized)


def image_size(source: ImageSource, max_pixels: int) -> tuple[int, int]:
    """Returns the width and height that `open_image` will give, from the header alone."""
    with _opened(source, max_pixels) as image:
        orientation = None
        if image is not source:
            # The base class's getexif is called because PNG's would decode the image.
            orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
        width, height = _limited_size(image.size)
        if orientation in _SIDEWAYS_ORIENTATIONS and image.format != "TIFF":
            return height, width
        return width, height


def _to_rgb(image: Image.Image) -> Image.Image:
    """Converts as a web page would show it. PIL alone makes transparent pixels black, and 16-bit greys white."""
    if image.mode.startswith("I;16"):
        return image.convert("I").point(lambda level: level / 257).convert("RGB")
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    foreground = image if image.mode in ("RGBA", "LA") else image.convert("RGBA")
    rgb = Image.new("RGB", image.size, "white")
    rgb.paste(foreground, mask=foreground)
    rgb.info = {key: value for key, value in image.info.items() if key != "transparency"}
    return rgb


@contextmanager
def _opened(source: ImageSource, max_pixels: int) -> Iterator[Image.Image]:
    with _as_input_error(source):
        if isinstance(source, Image.Image):
            yield source
            return
        file = io.BytesIO(source) if isinstance(source, bytes) else source
        with Image.open(file, formats=_FORMATS) as image:
            _request_smaller_decoding(image, max_pixels)
            if image.width * image.height > max_pixels:
                raise ValueError(f"it has more than {max_pixels:,} pixels, the limit that --max-image-pixels sets")
            yield image


def _request_smaller_decoding(image: Image.Image, max_pixels: int) -> None:
    """A JPEG can be decoded at a fraction of its size. A progressive one is held in memory whole all the same."""
    excess = image.width * image.height / max_pixels
    if excess <= 1 or image.info.get("progressive"):
        return
    factor = 2 ** math.ceil(math.log(excess, 4))
    image.draft(None, (max(1, image.width // factor), max(1, image.height // factor)))


@contextmanager
def _as_input_error(source: ImageSource) -> Iterator[None]:
    """Turns any error into an InputError that names the image."""
    if isinstance(source, UnavailableImage):
        raise InputError(f"The image {source:.200} is not fetched. Save it beside the data, and give its path.")
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # a damaged file raises whatever its decoder meets
        name = f"of {len(source):,} bytes" if isinstance(source, bytes) else source
        cause = f"it is not {', '.join(_FORMATS)}" if isinstance(error, UnidentifiedImageError) else error
        raise InputError(f"The image {name} cannot be read: {cause}.") from None


def _limited_size(size: tuple[int, int]) -> tuple[int, int]:
    if max(size) > MAX_IMAGE_ASPECT * min(size):
        raise ValueError(f"one side is more than {MAX_IMAGE_ASPECT} times the other")
    width, height = size
    factor = min(1, MAX_IMAGE_SIDE / max(size))
    return round(width * factor), round(height * factor)
