"""Images on their way to the user's code and back. Both ways they travel as data URLs."""

import base64
import io
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

from tidepool_worker.protocol import UserValue

PART_TYPES = ("image", "image_url", "input_image")
# What PNG holds without converting it.
PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA")


def image_columns(row: dict[str, Any]) -> dict[str, Any]:
    """`images` and `image` for a row that has any: all of them, and the first."""
    images = [_opened(base64.b64decode(url.partition(",")[2])) for url in row.get("images", [])]
    return {"images": images, "image": images[0]} if images else {}


def content_with_images(value: UserValue) -> list[Any] | None:
    """The parts of a message that shows `value`. None unless that is an image, or a list with an image in it."""
    items = value if isinstance(value, list | tuple) else [value]
    if not any(_is_pillow_image(item) or _is_image_part(item) for item in items):
        return None
    return [_as_part(item) for item in items]


def _opened(file: bytes) -> UserValue:
    """A Pillow image, as TRL gives it. Code that runs without Pillow gets the file's bytes."""
    if find_spec("PIL") is None:
        return file
    from PIL import Image, ImageOps

    return ImageOps.exif_transpose(Image.open(io.BytesIO(file)))


def _is_pillow_image(value: object) -> bool:
    return any(kind.__module__ == "PIL.Image" and kind.__name__ == "Image" for kind in type(value).__mro__)


def _is_image_part(value: object) -> bool:
    """A search result may have the type `image` too, but it does not hold the picture."""
    if not isinstance(value, Mapping) or value.get("type") not in PART_TYPES:
        return False
    sources = [value.get(field) for field in ("image", "image_url", "url")]
    sources = [source.get("url") if isinstance(source, Mapping) else source for source in sources]
    return any(_is_pillow_image(source) or str(source).startswith("data:") for source in sources)


def _as_part(item: UserValue) -> UserValue:
    image: UserValue = item.get("image") if isinstance(item, Mapping) else item
    if _is_pillow_image(image):
        file = io.BytesIO()
        (image if image.mode in PNG_MODES else image.convert("RGB")).save(file, "PNG")
        return {"type": "image", "image": "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()}
    return item if isinstance(item, Mapping) else {"type": "text", "text": str(item)}
