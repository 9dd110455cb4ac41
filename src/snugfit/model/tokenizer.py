"""Turns text and chats into tokens and back. Every path gives exactly one BOS token, if the model has one."""

import logging
from functools import cached_property
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError
from transformers import TokenizersBackend
from transformers.utils.chat_template_utils import render_jinja_template

from snugfit.architectures.meta_model import MetaModel
from snugfit.chat.probes import Tools
from snugfit.chat.template import ChatTemplate
from snugfit.chat.tool_turns import with_parsed_arguments, with_tool_turns
from snugfit.checkpoint.llava import IMAGE_MARK
from snugfit.data import Message, Record
from snugfit.data.chats import ToolChat
from snugfit.data.images import images_in, without_images
from snugfit.data.lengths import MAX_WHOLE
from snugfit.data.windows import MultimodalWindow
from snugfit.model.control_tokens import BREAK
from snugfit.model.conversations import conversation_name, conversation_template
from snugfit.model.image_inputs import require_vision
from snugfit.model.image_processor import ImageProcessor, Size
from snugfit.model.image_spans import PromptLayout
from snugfit.model.images import open_image
from snugfit.model.tokenizer_files import load_tokenizer
from snugfit.utils.errors import ContextError, InputError

log = logging.getLogger(__name__)

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json")
_CHUNK_CHARS = 2**16
_MAX_CHARS_PER_TOKEN = 16  # as a mean over a text
_MAX_RENDERED = 2 * MAX_WHOLE  # a template adds special tokens, and tools and calls of any length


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
        self.takes_parts = meta_model.takes_images  # such templates may skip content that is a plain string
        bos = self.backend.bos_token_id
        adds_bos = self.backend("a").input_ids[:1] == [bos]
        self.start: list[int] = [bos] if adds_bos else []
        self.end_token: int | None = self.backend.eos_token_id
        self._noted: set[str] = set()

    @property
    def has_template(self) -> bool:
        return self.backend.chat_template is not None

    def encode(self, text: str) -> list[int]:
        return self.with_bos(self.encode_piece(text))

    def with_bos(self, ids: list[int]) -> list[int]:
        """Prepends the BOS token, unless `ids` starts with it."""
        return ids if ids[: len(self.start)] == self.start else self.start + ids

    def encode_piece(self, text: str) -> list[int]:
        """Encodes without adding a BOS token."""
        text = text.encode(errors="replace").decode()  # a lone surrogate is not text to the tokenizer
        if self.max_tokens and self._is_far_longer_than(text, self.max_tokens):
            raise ContextError(
                f"The prompt has {len(text):,} characters, and the context holds {self.max_tokens:,} tokens."
            )
        ids = self.unlimited_ids(text)
        if ids and max(ids) >= self.vocabulary_size:
            raise InputError(f"The tokenizer in {self.folder} gave token {max(ids)}, which the model does not have.")
        return ids

    def _is_far_longer_than(self, text: str, max_tokens: int) -> bool:
        """Counts tokens chunk by chunk, so that a huge text is never tokenized whole."""
        if len(text) <= _CHUNK_CHARS:
            return False
        if len(text) > _CHUNK_CHARS + _MAX_CHARS_PER_TOKEN * max_tokens:
            return True
        num_tokens = 0
        for start in range(0, len(text), _CHUNK_CHARS):
            num_tokens += len(self.unlimited_ids(text[start : start + _CHUNK_CHARS]))
            if num_tokens > 1.1 * max_tokens:
                return True
        return False

    @cached_property
    def image_processor(self) -> ImageProcessor:
        return ImageProcessor(self._meta_model, self.backend)

    def layout(self, text: str, sizes: list[Size]) -> PromptLayout:
        """Encodes a text that has a mark for each of its images, whose widths and heights are `sizes`."""
        processor = self.image_processor
        text = processor.marked(text.encode(errors="replace").decode(), len(sizes))
        self.encode_piece(text.replace(processor.mark, ""))  # refuses a huge text, and tokens that the model lacks
        has_image_token = processor.processor.tokenizer is self.backend
        if has_image_token:
            processor.require_few_images(len(sizes))
        if self.max_tokens:
            processor.require_room(sizes, self.max_tokens)
        if has_image_token:
            return processor.layout(text, sizes)

        # The original LLaVA has no token for the mark, and encodes the texts between the marks separately.
        first, *others = text.split(processor.mark)
        pieces = [self.encode(first), *(self.encode(piece)[len(self.start) :] for piece in others)]
        return processor.layout_between(pieces, text, sizes)

    def add_image_token(self) -> int:
        self.backend.add_tokens([IMAGE_MARK], special_tokens=True)
        return self.backend.convert_tokens_to_ids(IMAGE_MARK)

    def encode_record(self, record: Record) -> list[int]:
        """Returns no tokens for a chat that the template refuses: data sets have a few whose turns do not alternate."""
        if isinstance(record, str):
            return self.encode(record)
        tools = record.tools if isinstance(record, ToolChat) else []
        images = images_in(record)
        if images and not self._takes_images():
            record = without_images(record)
            images = []
        try:
            text = self._render_record(record, tools)
            if not images:
                return self.encode(text[:_MAX_RENDERED])
            text = self.image_processor.marked(text, len(images))[:_MAX_RENDERED]
        except InputError as error:
            self.note_once("refused", f"{error} Such chats are skipped.")
            return []
        images = images[: text.count(self.image_processor.mark)]
        return self._window(text, images) if images else self.encode(text)

    def _takes_images(self) -> bool:
        try:
            require_vision(self._meta_model)
        except InputError as error:
            self.note_once("images", f"{error} The data's images are left out.")
            return False
        return bool(self.image_processor)  # a processor that cannot be built is an error, and no reason to skip a chat

    def _window(self, text: str, images: list[str | bytes]) -> list[int]:
        """Returns no tokens if the images do not fit the context."""
        # They are decoded now, so that a damaged image is found, and its memory known, before the run starts.
        sizes = [open_image(image).size for image in images]
        max_model_len = self._meta_model.max_model_len
        try:
            self.image_processor.require_room(sizes, max_model_len)
            layout = self.layout(text, sizes)
        except InputError as error:
            self.note_once("refused", f"{error} Such chats are skipped.")
            return []
        window = MultimodalWindow(layout.tokens[:max_model_len])
        window.images = images
        window.text = layout.text
        window.position_ids = layout.position_ids
        window.parts = layout.parts
        window.last_feature = layout.images_end - 1
        if layout.images_end > max_model_len:
            self.note_once("long", "Samples whose images alone pass the model's context are skipped.")
            return []
        return window

    def _render_record(self, chat: list[Message], tools: Tools) -> str:
        if tools or any("tool_calls" in turn for turn in chat):
            support = self.template.support
            if not support.knows_tools:
                self.note_once("tools", "The chat template leaves out tools or calls, so they are written as text.")
            chat, tools = with_tool_turns(with_parsed_arguments(chat, support), tools, self.template)
        return self.render(chat, add_generation_prompt=False, tools=tools or None)

    @cached_property
    def template(self) -> ChatTemplate:
        def render_or_empty(messages: list[Message], add_generation_prompt: bool = False, **variables: Any) -> str:
            try:
                return self._apply_template(messages, add_generation_prompt, **variables)
            except Exception:  # a template may raise anything
                return ""

        return ChatTemplate(render_or_empty, str(self.backend.chat_template), self.backend.get_added_vocab())

    def open_user_turn(self) -> list[int]:
        """Returns the tokens that come before a user's first word."""
        placeholder = "SNUGFIT"
        text = self.render([{"role": "user", "content": placeholder}], add_generation_prompt=False)
        return self.encode(text.partition(placeholder)[0])

    def encode_markup(self, text: str) -> list[int]:
        """Encodes a piece from the middle of a text, before which some tokenizers would put a space."""
        anchor = self.encode_piece("\0")
        ids = self.encode_piece(f"\0{text}")
        return ids[len(anchor) :] if ids[: len(anchor)] == anchor else self.encode_piece(text)

    def decode(self, ids: list[int], skip_special: bool = True) -> str:
        if self._decodes_plainly:  # transformers' wrapper takes most of a short text's time
            return self.backend.backend_tokenizer.decode(ids, skip_special_tokens=skip_special)
        return self.backend.decode(ids, skip_special_tokens=skip_special, clean_up_tokenization_spaces=False)

    @cached_property
    def _decodes_plainly(self) -> bool:
        kind = type(self.backend)
        return kind.decode is TokenizersBackend.decode and kind._decode is TokenizersBackend._decode

    def render(self, messages: list[Message], add_generation_prompt: bool, **variables: Any) -> str:
        """Applies the chat template. With `add_generation_prompt`, the text ends with the generation prompt."""
        try:
            return self._apply_template(messages, add_generation_prompt, **variables)
        except TemplateSyntaxError as error:
            raise InputError(
                f"The chat template is not valid Jinja, at its line {error.lineno}: {error.message} "
                "A model keeps it in chat_template.jinja or tokenizer_config.json."
            ) from error
        except Exception as error:  # a template may raise anything
            match messages:
                case [{"role": "system", "content": str(system)}, {"role": "user", "content": str(user)}, *rest]:
                    merged = {"role": "user", "content": f"{system}\n\n{user}"}
                    text = self.render([merged, *rest], add_generation_prompt, **variables)
                    self.note_once("system", "The chat template takes no system turn, so that opens the user's.")
                    return text
            roles = ", ".join(str(message.get("role")) for message in messages[:8])
            raise InputError(f"The chat template refused a chat with turns {roles}: {error}.") from error

    def _apply_template(self, messages: list[Message], add_generation_prompt: bool, **variables: Any) -> str:
        convert = _with_content_as_parts if self.takes_parts and self.has_template else _with_content_as_text
        messages = [convert(message) for message in messages]
        template = self._choose_template()
        variables["add_generation_prompt"] = add_generation_prompt
        if all(message.get("content", "") is not None for message in messages):
            return self.backend.apply_chat_template(messages, chat_template=template, tokenize=False, **variables)

        # apply_chat_template drops a null content, by which some templates know a turn with calls.
        template = self.backend.get_chat_template(template, variables.get("tools"))
        variables = self.backend.special_tokens_map | variables
        (text,), _ = render_jinja_template([messages], chat_template=template, **variables)
        return text

    def unlimited_ids(self, text: str) -> list[int]:
        """Encodes without special tokens, and without checking the length or the ids."""
        pieces = [text] if self.backend.is_fast else text.split(BREAK)  # see `remove_breaks_in`
        ids = []
        for piece in pieces:
            ids += self.backend(piece, add_special_tokens=False, verbose=False).input_ids
        return ids

    def _choose_template(self) -> str | None:
        if self.has_template:
            return None  # transformers then takes the model's
        self.note_once("template", f"{self.folder} has no chat template, so turns are joined as plain text.")
        return "{{ messages | map(attribute='content') | join('\\n\\n') }}"

    def note_once(self, kind: str, note: str) -> None:
        if kind not in self._noted:
            self._noted.add(kind)
            log.warning("%s", note)


def _with_content_as_parts(message: Message) -> Message:
    content = message.get("content")
    if not isinstance(content, str):
        return message
    return message | {"content": [{"type": "text", "text": content}]}


def _with_content_as_text(message: Message) -> Message:
    content = message.get("content")
    if not isinstance(content, list):
        return message
    text = "\n".join(part.get("text", IMAGE_MARK) for part in content)
    return message | {"content": text.replace(f"{IMAGE_MARK}\n", IMAGE_MARK)}
