"""Answers that keep to a JSON schema. llguidance says which tokens may come next."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from snugfit.model.tokenizer import Tokenizer
from snugfit.utils.errors import InputError

_MAX_LEXER_STATES = 20_000  # of about 1 KiB each
# With free whitespace, a small model may write nothing else.
_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Grammar:
    """The state of one answer."""

    def __init__(self, start: Any) -> None:
        self.start = start

    @cached_property
    def matcher(self) -> Any:
        """Made on first use, so that a sequence in the queue holds none."""
        return self.start.deep_copy()

    def copy(self) -> "Grammar":
        return Grammar(self.start)

    def forbidden(self, like: Tensor) -> Tensor:
        allowed = torch.frombuffer(bytearray(self.matcher.compute_logit_bias()), dtype=torch.uint8)
        self.check()
        return (allowed[: len(like)] == 0).to(like.device)

    def ends_with(self, token: int) -> bool:
        self.matcher.consume_token(token)
        self.check()
        return self.matcher.is_stopped()

    def check(self) -> None:
        if self.matcher.is_error():
            raise InputError(f"The JSON schema cannot be followed: {self.matcher.get_error():.400}")


class Grammars:
    def __init__(self, tokenizer: Tokenizer, stop_tokens: frozenset[int]) -> None:
        import llguidance  # its memory is not spent on runs with no schema

        self.library = llguidance
        size = max(tokenizer.vocabulary_size, len(tokenizer.backend))
        try:
            described = tokenizer.backend.backend_tokenizer.to_str()
            self.vocabulary = llguidance.LLTokenizer(
                described, size, sorted(t for t in stop_tokens if t < size) or None
            )
        except (AttributeError, ValueError) as error:
            raise InputError(f"llguidance cannot read this model's tokenizer: {error}") from None

    def for_schema(self, schema: dict[str, Any]) -> Grammar:
        limits = self.library.LLParserLimits(max_lexer_states=_MAX_LEXER_STATES, verbose_errors=False)
        try:
            source = self.library.LLMatcher.grammar_from_json_schema(schema, _LAYOUT)
        except ValueError as error:
            raise InputError(f"The JSON schema is not valid: {error}") from None
        (grammar := Grammar(self.library.LLMatcher(self.vocabulary, source, log_level=0, limits=limits))).check()
        return grammar.copy()
