"""The tokenizer that the engine chats with. It knows which of the model's tokens are markup."""

import inspect
import json
import re
from functools import cached_property

from snugfit.architectures.meta_model import MetaModel
from snugfit.chat import probes
from snugfit.chat.response_template import ResponseTemplateParser
from snugfit.checkpoint.llava import IMAGE_MARK
from snugfit.model.control_tokens import ControlTokens, remove_breaks_in
from snugfit.model.tokenizer import Tokenizer


class ChatTokenizer(Tokenizer):
    def __init__(self, meta_model: MetaModel, max_tokens: int) -> None:
        super().__init__(meta_model, max_tokens=max_tokens)
        remove_breaks_in(self.backend)

    @cached_property
    def control_tokens(self) -> ControlTokens:
        special = set(self._special_tokens)
        if self._meta_model.takes_images:
            special.add(IMAGE_MARK)
            special.add(str(getattr(self.backend, "image_token", IMAGE_MARK)))
        source = str(self.backend.chat_template)
        # Words and runs of spaces that were added to a vocabulary are no markup, though the template may hold them.
        added = [token for token in self.backend.get_added_vocab() if re.search(r"[^\w\s]", token)]
        in_template = {token for token in added if token in source or token in self._answer_markup}
        return ControlTokens(special, in_template, self.special_tokens_in_reasoning, source)

    @cached_property
    def reserved_variables(self) -> set[str]:
        """The names that transformers would take as its own options, and not pass to the template."""
        options = inspect.signature(self.backend.apply_chat_template).parameters.keys() - {"documents", "kwargs"}
        return options | {"self", "messages", "conversations", "compiled_template"}

    @cached_property
    def needs_response_template(self) -> bool:
        """Where the chat template shows the same format, the parser derived from it is used: it streams arguments."""
        response_template = getattr(self.backend, "response_template", None)
        if not response_template:
            return False
        fields = response_template.get("fields", {})
        answer_format = self.template.answer_format
        if fields.keys() & probes.REASONING_FIELDS and not answer_format.reasoning:
            return True
        if "tool_calls" not in fields:
            return False
        parser = ResponseTemplateParser(self.backend, "", probes.TOOLS)
        return not (answer_format.calls and self.template.is_read_by(parser))

    @cached_property
    def special_tokens_in_answers(self) -> set[str]:
        """Those that the answer's parser has to see."""
        return {token for token in self._special_tokens if token in self._answer_markup}

    @cached_property
    def special_tokens_in_reasoning(self) -> set[str]:
        """The marks around a thought. Where they are those of a message, they are left out."""
        reasoning = self.template.answer_format.reasoning
        if not reasoning or reasoning.content_open:
            return set()
        return {token for token in self._special_tokens if token in reasoning.open + reasoning.close}

    @cached_property
    def special_ids_outside_answers(self) -> frozenset[int]:
        in_answers = self.special_tokens_in_answers
        return frozenset(token_id for token, token_id in self._special_tokens.items() if token not in in_answers)

    @cached_property
    def _special_tokens(self) -> dict[str, int]:
        added = self.backend.added_tokens_decoder.items()
        return {token.content: token_id for token_id, token in added if token.special}

    @cached_property
    def _answer_markup(self) -> str:
        markup = " ".join(self.template.answer_format.markup)
        if self.needs_response_template:
            markup += json.dumps(self.backend.response_template, ensure_ascii=False).replace("\\", "")  # of patterns
        return markup
