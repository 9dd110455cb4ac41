"""The text that a proof runs on."""

import logging
import os
import random
from pathlib import Path

from snugfit.data import read_records
from snugfit.data.windows import Window, shuffled_windows, take_tokens
from snugfit.errors import InputError
from snugfit.model.skeleton import Skeleton
from snugfit.model.tokenizer import Tokenizer, has_tokenizer

log = logging.getLogger(__name__)

_PASSAGES = Path(__file__).with_name("passages.jsonl")  # written for this purpose, so no model has learnt them
_WINDOW_TOKENS = 512
_BUILT_IN_TOKENS, _DATA_TOKENS = 2048, 8192


def built_in_windows(skeleton: Skeleton) -> list[Window]:
    if not has_tokenizer(skeleton):
        log.warning("%s has no tokenizer, so the proof runs on random tokens.", skeleton.checkpoint.folder)
        chance, length = random.Random(0), min(128, skeleton.config.max_position_embeddings)
        return [chance.choices(range(skeleton.config.vocab_size), k=length) for _ in range(8)]
    return _windows(skeleton, _PASSAGES, _BUILT_IN_TOKENS)


def data_windows(skeleton: Skeleton, data: str | os.PathLike[str]) -> list[Window]:
    return _windows(skeleton, data, _DATA_TOKENS)


def _windows(skeleton: Skeleton, data: str | os.PathLike[str], tokens: int) -> list[Window]:
    tokenizer, records = Tokenizer(skeleton), read_records(data)
    if data == _PASSAGES and not tokenizer.has_template:
        records = (record for record in records if isinstance(record, str))
    length = min(_WINDOW_TOKENS, skeleton.config.max_position_embeddings)
    windows = take_tokens(shuffled_windows(records, tokenizer, length, seed=0, most=tokens // 8), tokens)
    if not any(len(window) > 1 for window in windows):
        raise InputError(f"{data} holds no sample of two tokens or more.")
    return windows
