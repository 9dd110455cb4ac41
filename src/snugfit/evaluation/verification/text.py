"""The text that verification or evaluation runs on."""

import io
import logging
import os
import random
from pathlib import Path

from PIL import Image, ImageDraw

from snugfit.architectures.meta_model import MetaModel
from snugfit.data import Message, read_records
from snugfit.data.windows import Window, shuffled_windows, take_tokens
from snugfit.model.tokenizer import Tokenizer, has_tokenizer
from snugfit.utils.errors import InputError

log = logging.getLogger(__name__)

_PASSAGES = Path(__file__).with_name("passages.jsonl")  # written for this purpose, so no model has learnt them
_WINDOW_TOKENS = 512
_BUILT_IN_TOKENS = 2048
_DATA_TOKENS = 8192


def built_in_windows(meta_model: MetaModel, image: bool = False, length: int = _WINDOW_TOKENS) -> list[Window]:
    """`image` adds a chat about a drawn image, for a model whose vision encoder is quantized."""
    if not has_tokenizer(meta_model.checkpoint.folder):
        if not meta_model.checkpoint.is_described:
            log.warning("%s has no tokenizer, so random tokens are used.", meta_model.checkpoint.folder)
        rng = random.Random(0)
        length = min(128, length, meta_model.max_model_len)
        return [rng.choices(range(meta_model.config.vocab_size), k=length) for _ in range(8)]
    tokenizer = Tokenizer(meta_model)
    windows = _windows(meta_model, tokenizer, _PASSAGES, _BUILT_IN_TOKENS, length)
    if image:
        return [*windows, tokenizer.encode_record(_image_chat())]
    return windows


def data_windows(
    meta_model: MetaModel,
    data: str | os.PathLike[str],
    tokens: int = _DATA_TOKENS,
    length: int = _WINDOW_TOKENS,
    column: str | None = None,
) -> list[Window]:
    return _windows(meta_model, Tokenizer(meta_model), data, tokens, length, column)


def _image_chat() -> list[Message]:
    image = Image.new("RGB", (512, 256), "white")
    draw = ImageDraw.Draw(image)
    draw.ellipse((32, 48, 192, 208), "red")
    draw.rectangle((304, 48, 464, 208), "blue")
    file = io.BytesIO()
    image.save(file, "PNG")
    question = [{"type": "image", "image": file.getvalue()}, {"type": "text", "text": "Describe this image."}]
    answer = "There is a red circle on the left and a blue square on the right, on a white background."
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def _windows(
    meta_model: MetaModel,
    tokenizer: Tokenizer,
    data: str | os.PathLike[str],
    tokens: int,
    length: int,
    column: str | None = None,
) -> list[Window]:
    records = read_records(data, column)
    if data == _PASSAGES and not tokenizer.has_template:
        records = (record for record in records if isinstance(record, str))
    length = min(length, meta_model.max_model_len)
    shuffled = shuffled_windows(records, tokenizer, length, seed=0, max_records=max(1, tokens // 8))
    windows = take_tokens(shuffled, tokens)
    if not any(len(window) > 1 for window in windows):
        raise InputError(f"{data} holds no sample of two tokens or more.")
    return windows
