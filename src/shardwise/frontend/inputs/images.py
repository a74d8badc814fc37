"""Decoding the images of a chat. They may come from a stranger, so no URL is fetched and no path is opened."""

import base64
import io
import re
import reprlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from shardwise.errors import InvalidArgument, explained

if TYPE_CHECKING:
    from PIL.Image import Image

FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
MAX_IMAGES = 32  # in one chat, like the next
MAX_PIXELS = 64_000_000
MAX_ASPECT_RATIO = 200  # processors that scale up the shorter side would make a thin image huge
LOW_DETAIL_SIDE = 512  # as in OpenAI's API
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)


class LowDetail(NamedTuple):
    """An image that is to be scaled down, so that it takes fewer tokens."""

    image: object


def open_images(given: Sequence[object], name: str) -> "list[Image]":
    """Upright and in RGB."""
    if len(given) > MAX_IMAGES:
        raise InvalidArgument(f"{name} has {len(given)} images, and the limit is {MAX_IMAGES}. Send fewer.")
    images, pixels = [], 0
    for number, each in enumerate(given, 1):
        what = f"Image {number} of {name[0].lower()}{name[1:]}"
        with explained(f"{what} is damaged", InvalidArgument):
            image = _open(each.image if isinstance(each, LowDetail) else each, what)  # reads only the header
            if (pixels := pixels + image.width * image.height) > MAX_PIXELS:
                raise InvalidArgument(f"{name} has images of over {MAX_PIXELS:,} pixels in all. Scale them down.")
            _check(image, what)
            images.append(_upright_rgb(image))
            if isinstance(each, LowDetail):
                images[-1].thumbnail((LOW_DETAIL_SIDE, LOW_DETAIL_SIDE))
    return images


def _open(given: object, what: str) -> "Image":
    from PIL import Image, UnidentifiedImageError

    if isinstance(given, Image.Image):
        return given
    if not isinstance(given, str) or not (start := _DATA_URL.match(given)):
        raise InvalidArgument(
            f"{what} is {reprlib.repr(given)}. No URL is fetched and no path is opened: "
            'send it inline, as "data:image/png;base64,..." or as a PIL image.'
        )
    with explained(f"{what} is not valid base64", InvalidArgument):
        data = base64.b64decode("".join(given[start.end() :].split()), validate=True)
    try:
        return Image.open(io.BytesIO(data), formats=FORMATS)
    except UnidentifiedImageError:
        raise InvalidArgument(f"{what} is damaged, or its format is none of {', '.join(FORMATS)}.") from None
    except Image.DecompressionBombError:
        raise InvalidArgument(f"{what} has over {MAX_PIXELS:,} pixels. Scale it down.") from None


def _check(image: "Image", what: str) -> None:
    if not 0 < max(image.size) <= MAX_ASPECT_RATIO * min(image.size):
        raise InvalidArgument(
            f"{what} is {image.width} by {image.height} pixels, and one side may be at most {MAX_ASPECT_RATIO} times "
            "the other. Crop it."
        )
    if getattr(image, "is_animated", False) and image.format != "MPO":  # a camera's JPEG with its previews
        raise InvalidArgument(f"{what} is animated. Send its frames as separate images.")
    if image.mode.startswith(("I", "F")):  # converting would clip them to white
        raise InvalidArgument(f"{what} has more than 8 bits of gray (mode {image.mode}). Convert it to 8 bits.")


def _upright_rgb(image: "Image") -> "Image":
    from PIL import Image, ImageOps

    image = ImageOps.exif_transpose(image)
    if image.has_transparency_data:  # or black text on a clear ground would be all black
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
