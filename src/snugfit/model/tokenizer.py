"""Text and chats to tokens and back. Every path gives exactly one start token, if the model has one."""

import logging
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError

from snugfit.architectures.meta_model import MetaModel
from snugfit.checkpoint.llava import IMAGE_MARK
from snugfit.data import Message, Record
from snugfit.data.chats import ToolChat
from snugfit.data.images import images_in, without_images
from snugfit.data.lengths import MAX_WHOLE
from snugfit.data.windows import MultimodalWindow
from snugfit.model.conversations import conversation_name, conversation_template
from snugfit.model.images import open_image
from snugfit.model.tokenizer_files import load_tokenizer
from snugfit.model.tools import Tools, ToolSupport
from snugfit.model.vision import IMAGE_TOKEN, ImageEncoder
from snugfit.utils.errors import ContextError, InputError

log = logging.getLogger(__name__)

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json")
_PIECE = 2**16  # characters
_LONGEST_TOKENS = 16  # in characters, as a mean
_MAX_RENDERED = 2 * MAX_WHOLE  # a template adds its marks, and tools and calls of any length


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _VOCABULARY_FILES)


class Tokenizer:
    def __init__(self, meta_model: MetaModel, folder: Path | None = None, max_tokens: int | None = None) -> None:
        self.max_tokens = max_tokens  # a text far beyond it is refused before it takes memory
        self._meta_model = meta_model
        self.folder = folder or meta_model.checkpoint.folder
        self.vocabulary_size: int = meta_model.config.vocab_size
        if not has_tokenizer(self.folder):
            raise InputError(f"{self.folder} has no tokenizer.json or tokenizer.model, so it cannot read text.")
        self.backend = load_tokenizer(self.folder, meta_model.model.config, meta_model.trust_remote_code)
        if self.backend.chat_template is None and meta_model.checkpoint.vision_encoder_folder:
            log.warning(
                "Using LLaVA's %s conversation. A chat_template.jinja in the folder overrides it.",
                conversation_name(meta_model.checkpoint),
            )
            self.backend.chat_template = conversation_template(meta_model.checkpoint)
        self.takes_parts = meta_model.family.takes_images  # such templates may skip content that is a plain string
        bos = self.backend.bos_token_id
        self.start: list[int] = [bos] if self.backend("a").input_ids[:1] == [bos] else []
        self._noted: set[str] = set()
        self.end_token: int | None = self.backend.eos_token_id

    @property
    def has_template(self) -> bool:
        return self.backend.chat_template is not None

    def encode(self, text: str) -> list[int]:
        return self.started(self.encode_piece(text))

    def started(self, ids: list[int]) -> list[int]:
        return ids if ids[: len(self.start)] == self.start else self.start + ids

    def encode_piece(self, text: str) -> list[int]:
        """With no start token."""
        text = text.encode(errors="replace").decode()  # a lone surrogate is not text to the tokenizer
        if self.max_tokens and len(text) > _PIECE:
            counts = accumulate(
                len(self.unlimited_ids(text[start : start + _PIECE])) for start in range(0, len(text), _PIECE)
            )
            if len(text) > _PIECE + _LONGEST_TOKENS * self.max_tokens or any(n > 1.1 * self.max_tokens for n in counts):
                raise ContextError(
                    f"The prompt has {len(text):,} characters, and the context holds {self.max_tokens:,} tokens."
                )
        ids = self.unlimited_ids(text)
        if ids and max(ids) >= self.vocabulary_size:
            raise InputError(f"The tokenizer in {self.folder} gave token {max(ids)}, which the model does not have.")
        return ids

    def encode_marked(self, text: str, images: int) -> list[int]:
        """Each image gets one IMAGE."""
        if not images:
            return self.encode(text)
        if text.count(IMAGE_MARK) != images:
            raise InputError(
                f"The prompt marks {text.count(IMAGE_MARK)} places with {IMAGE_MARK}, for {images} images."
            )
        if (mark := self.backend.get_added_vocab().get(IMAGE_MARK)) is not None and mark < self.vocabulary_size:
            return [IMAGE_TOKEN if token == mark else token for token in self.encode(text)]
        first, *others = map(self.encode, text.split(IMAGE_MARK))
        return first + [token for other in others for token in [IMAGE_TOKEN, *other[len(self.start) :]]]

    def add_image_token(self) -> int:
        self.backend.add_tokens([IMAGE_MARK], special_tokens=True)
        return self.backend.convert_tokens_to_ids(IMAGE_MARK)

    def encode_record(self, record: Record) -> list[int]:
        """Nothing for a chat that the template refuses, as data sets have a few whose turns do not alternate."""
        if isinstance(record, str):
            return self.encode(record)
        tools = record.tools if isinstance(record, ToolChat) else []
        images = images_in(record)
        if images and not self.takes_parts:
            self.note_once("images", f"{self.folder} is run on text only, so the data's images are left out.")
            record = without_images(record)
            images = []
        try:
            text = self._render_record(record, tools)
            if len(text) > _MAX_RENDERED:
                text = text[:_MAX_RENDERED]
                images = images[: text.count(IMAGE_MARK)]
            tokens = self.encode_marked(text, len(images))
        except InputError as error:
            self.note_once("refused", f"{error} Such chats are skipped.")
            return []
        if not images:
            return tokens
        # Each is prepared now, so that a damaged one is found, and its memory known, before any work.
        sizes = (image.size for image in map(open_image, images) if self._image_encoder.prepare(image))
        layouts = (self._image_encoder.layout(size, self.encode_piece) for size in sizes)
        window = MultimodalWindow(
            new for token in tokens for new in (next(layouts) if token == IMAGE_TOKEN else [token])
        )
        window.images = images
        window.last_feature = len(window) - 1 - window[::-1].index(IMAGE_TOKEN)
        if window.last_feature >= self._meta_model.max_model_len:
            self.note_once("long", "Samples whose images alone pass the model's context are skipped.")
            return []
        del window[self._meta_model.max_model_len :]
        return window

    def _render_record(self, chat: list[Message], tools: Tools) -> str:
        if tools or any("tool_calls" in turn for turn in chat):
            if not self._tool_support.is_whole:
                self.note_once("tools", "The chat template leaves out tools or calls, so they are written as text.")
            chat, tools = self._tool_support.adapted(chat, tools)
        return self.render(chat, awaiting_answer=False, tools=tools or None)

    @cached_property
    def _tool_support(self) -> ToolSupport:
        def tried(messages: list[Message], tools: Tools) -> str:
            try:
                return self.render(messages, awaiting_answer=False, tools=tools)
            except InputError:
                return ""

        return ToolSupport.of(tried)

    @cached_property
    def _image_encoder(self) -> ImageEncoder:
        return ImageEncoder(self._meta_model)

    def open_user_turn(self) -> list[int]:
        """The tokens that come before a user's first word."""
        mark = "SNUGFIT"
        return self.encode(self.render([{"role": "user", "content": mark}], False).partition(mark)[0])

    def decode(self, ids: list[int], skip_special: bool = True) -> str:
        return self.backend.decode(ids, skip_special_tokens=skip_special, clean_up_tokenization_spaces=False)

    def render(self, messages: list[Message], awaiting_answer: bool, **variables: Any) -> str:
        try:
            return self.backend.apply_chat_template(
                list(map(_in_parts if self.takes_parts and self.has_template else _as_text, messages)),
                chat_template=self._choose_template(),
                tokenize=False,
                add_generation_prompt=awaiting_answer,
                **variables,
            )
        except TemplateSyntaxError as error:
            raise InputError(
                f"The chat template is not valid Jinja, at its line {error.lineno}: {error.message} "
                "A model keeps it in chat_template.jinja or tokenizer_config.json."
            ) from error
        except Exception as error:  # a template may raise anything
            match messages:
                case [{"role": "system", "content": str(system)}, {"role": "user", "content": str(user)}, *rest]:
                    text = self.render(
                        [{"role": "user", "content": f"{system}\n\n{user}"}, *rest], awaiting_answer, **variables
                    )
                    self.note_once("system", "The chat template takes no system turn, so that opens the user's.")
                    return text
            roles = ", ".join(str(message.get("role")) for message in messages[:8])
            raise InputError(f"The chat template refused a chat with turns {roles}: {error}.") from error

    def unlimited_ids(self, text: str) -> list[int]:
        return self.backend(text, add_special_tokens=False, verbose=False).input_ids

    def _choose_template(self) -> str | None:
        if self.has_template:
            return None  # the model's own
        self.note_once("template", f"{self.folder} has no chat template, so turns are joined as plain text.")
        return "{{ messages | map(attribute='content') | join('\\n\\n') }}"

    def note_once(self, kind: str, note: str) -> None:
        if kind not in self._noted:
            self._noted.add(kind)
            log.warning("%s", note)


def _in_parts(message: Message) -> Message:
    content = message.get("content")
    return message | {"content": [{"type": "text", "text": content}]} if isinstance(content, str) else message


def _as_text(message: Message) -> Message:
    if not isinstance(content := message.get("content"), list):
        return message
    return message | {"content": "\n".join(part.get("text", IMAGE_MARK) for part in content)}
