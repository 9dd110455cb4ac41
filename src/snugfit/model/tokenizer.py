"""Text and chats to tokens and back. Every path gives exactly one start token, if the model has one."""

import logging
from functools import cached_property
from typing import Any

import jinja2
from transformers import AutoTokenizer

from snugfit.checkpoint.jsonfile import read_json
from snugfit.data import Message, Record
from snugfit.errors import InputError
from snugfit.model.skeleton import Skeleton

log = logging.getLogger(__name__)

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json")


def has_tokenizer(skeleton: Skeleton) -> bool:
    return any((skeleton.checkpoint.folder / name).is_file() for name in _VOCABULARY_FILES)


class Tokenizer:
    def __init__(self, skeleton: Skeleton) -> None:
        self.folder = skeleton.checkpoint.folder
        self.vocabulary_size: int = skeleton.config.vocab_size
        if not has_tokenizer(skeleton):
            raise InputError(f"{self.folder} has no tokenizer.json or tokenizer.model, so it cannot read text.")
        try:
            self._tokenizer = AutoTokenizer.from_pretrained(
                self.folder, config=skeleton.model.config, trust_remote_code=False
            )
        except Exception as error:  # the tokenizers library raises bare Exceptions
            raise InputError(f"The tokenizer in {self.folder} cannot be read: {error}") from error
        if self._tokenizer.chat_template is None and (self.folder / "chat_template.json").is_file():
            self._tokenizer.chat_template = read_json(self.folder / "chat_template.json").get("chat_template")
        bos = self._tokenizer.bos_token_id
        self.start: list[int] = [bos] if self._tokenizer("a").input_ids[:1] == [bos] else []
        self.end_token: int | None = self._tokenizer.eos_token_id

    @property
    def has_template(self) -> bool:
        return self._tokenizer.chat_template is not None

    def encode(self, text: str) -> list[int]:
        text = text.encode(errors="replace").decode()  # a lone surrogate is not text to the tokenizer
        ids = self._tokenizer(text, add_special_tokens=False, verbose=False).input_ids
        if ids and max(ids) >= self.vocabulary_size:
            raise InputError(f"The tokenizer in {self.folder} gave token {max(ids)}, which the model does not have.")
        return ids if ids[: len(self.start)] == self.start else self.start + ids

    def encode_chat(self, messages: list[Message], *, awaiting_answer: bool) -> list[int]:
        return self.encode(self._render(messages, awaiting_answer))

    def encode_record(self, record: Record) -> list[int]:
        return self.encode(record) if isinstance(record, str) else self.encode_chat(record, awaiting_answer=False)

    def open_user_turn(self) -> list[int]:
        """The tokens that come before a user's first word."""
        mark = "SNUGFIT"
        return self.encode(self._render([{"role": "user", "content": mark}], False).partition(mark)[0])

    def decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def _render(self, messages: list[Message], awaiting_answer: bool) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                messages, chat_template=self._template, tokenize=False, add_generation_prompt=awaiting_answer
            )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            roles = ", ".join(str(message.get("role")) for message in messages[:8])
            raise InputError(
                f"The chat template in {self.folder} refused a chat with turns {roles}: {error}"
            ) from error

    @cached_property
    def _template(self) -> Any:
        if self.has_template:
            return None  # the model's own
        log.warning("%s has no chat template, so turns are joined as plain text.", self.folder)
        return "{{ messages | map(attribute='content') | join('\\n\\n') }}"
