"""Images in a chat, each as a path or as a file's bytes. They are opened only if their record is drawn."""

import base64
import binascii
import re
from pathlib import Path
from typing import Any

from snugfit.data.chats import Message, text_of
from snugfit.utils.errors import InputError

_MARK = re.compile(r"<image>\n?")  # as in LLaVA's training data


class UnavailableImage(str):
    """The URL or path of an image that cannot be read here. It is an error only if the model needs the image."""


def with_images(chat: list[Message], images: list[Any], folder: Path | None) -> list[Message]:
    """Fills the chat's image placeholders with the record's images. Without any, they begin the first user turn."""
    turns = [_parts(turn["content"], split_at_marks=bool(images)) for turn in chat]
    image_parts = [part for parts in turns for part in parts if part["type"] == "image"]
    if not image_parts and not images:
        return chat
    placeholders = [part for part in image_parts if part["image"] is None]
    if not placeholders:
        placeholders = [{"type": "image", "image": None} for _ in images]
        roles = [turn["role"] for turn in chat]
        first_user_turn = roles.index("user") if "user" in roles else 0
        turns[first_user_turn][:0] = placeholders
        image_parts += placeholders
    if len(placeholders) != len(images):
        raise InputError(f"the chat marks {len(placeholders)} places for images, and the record has {len(images)}.")
    for part, image in zip(placeholders, images, strict=True):
        part["image"] = image
    for part in image_parts:
        part["image"] = _path_or_bytes(part["image"], folder)
    return [turn | {"content": parts} for turn, parts in zip(chat, turns, strict=True)]


def images_in(chat: list[Message]) -> list[str | bytes]:
    contents = (turn["content"] for turn in chat if isinstance(turn["content"], list))
    return [part["image"] for parts in contents for part in parts if part["type"] == "image"]


def without_images(chat: list[Message]) -> list[Message]:
    return [turn | {"content": text_of(turn["content"])} for turn in chat]


def _parts(content: str | list[dict[str, Any]], split_at_marks: bool) -> list[dict[str, Any]]:
    if isinstance(content, list):
        return content
    first, *others = _MARK.split(content) if split_at_marks else [content]
    parts: list[dict[str, Any]] = [{"type": "text", "text": first}]
    for text in others:
        parts += [{"type": "image", "image": None}, {"type": "text", "text": text}]
    return [part for part in parts if part.get("text") != ""] or parts


def _path_or_bytes(image: Any, folder: Path | None) -> str | bytes:
    if isinstance(image, dict):  # Parquet's form, or OpenAI's
        image = image.get("bytes") or image.get("url") or image.get("path")
    if isinstance(image, bytes):
        return image
    if not isinstance(image, str):
        raise InputError(f"{image!r:.40} is not an image. Give a path, a data URL or a file's bytes.")
    if image.startswith("data:"):
        try:
            return base64.b64decode(image.partition(",")[2])
        except binascii.Error:
            raise InputError("an image's data URL is not valid base64.") from None
    if "://" in image or folder is None:  # a hub's data set may not name files on this machine
        return UnavailableImage(image)
    return str(folder / image.replace("\\", "/"))
