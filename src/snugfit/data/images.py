"""Images in a chat, each as a path or as a file's bytes. They are opened only if their record is drawn."""

import base64
import binascii
import re
from pathlib import Path
from typing import Any

from snugfit.data.chats import Message, text_of
from snugfit.utils.errors import InputError

_MARK = re.compile(r"<image>\n?")  # as in LLaVA's training data


class Elsewhere(str):
    """An image that the data names and does not hold. That is an error only for a model that needs it."""


def with_images(chat: list[Message], given: list[Any], folder: Path | None) -> list[Message]:
    """`given` fill the places that the chat marks. With none marked, they open the user's first turn."""
    turns = [_parts(turn["content"], split=bool(given)) for turn in chat]
    places = [part for parts in turns for part in parts if part["type"] == "image"]
    if not places and not given:
        return chat
    if not (empty := [part for part in places if part["image"] is None]):
        empty = [{"type": "image", "image": None} for _ in given]
        turns[next((index for index, turn in enumerate(chat) if turn["role"] == "user"), 0)][:0] = empty
        places += empty
    if len(empty) != len(given):
        raise InputError(f"the chat marks {len(empty)} places for images, and the record has {len(given)}.")
    for part, image in zip(empty, given, strict=True):
        part["image"] = image
    for part in places:
        part["image"] = _located(part["image"], folder)
    return [turn | {"content": parts} for turn, parts in zip(chat, turns, strict=True)]


def images_in(chat: list[Message]) -> list[str | bytes]:
    contents = (turn["content"] for turn in chat if isinstance(turn["content"], list))
    return [part["image"] for parts in contents for part in parts if part["type"] == "image"]


def without_images(chat: list[Message]) -> list[Message]:
    return [turn | {"content": text_of(turn["content"])} for turn in chat]


def _parts(content: str | list[dict[str, Any]], split: bool) -> list[dict[str, Any]]:
    if isinstance(content, list):
        return content
    first, *others = _MARK.split(content) if split else [content]
    parts: list[dict[str, Any]] = [{"type": "text", "text": first}]
    for text in others:
        parts += [{"type": "image", "image": None}, {"type": "text", "text": text}]
    return [part for part in parts if part.get("text") != ""] or parts


def _located(image: Any, folder: Path | None) -> str | bytes:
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
        return Elsewhere(image)
    return str(folder / image.replace("\\", "/"))
