"""Structured output: llguidance says which tokens keep an answer to its JSON schema."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from snugfit.model.tokenizer import Tokenizer
from snugfit.utils.errors import InputError

_MAX_LEXER_STATES = 20_000  # of about 1 KiB each
# With free whitespace, a small model may write nothing else.
_JSON_OPTIONS: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Grammar:
    """How far one answer has come in its schema."""

    def __init__(self, initial_matcher: Any) -> None:
        self._initial_matcher = initial_matcher

    @cached_property
    def _matcher(self) -> Any:
        """It is copied on first use, so that a waiting sequence holds none."""
        return self._initial_matcher.deep_copy()

    def copy(self) -> "Grammar":
        """Returns the same grammar in its initial state."""
        return Grammar(self._initial_matcher)

    def forbidden_mask(self, logits: Tensor) -> Tensor:
        """True for each token that may not come next. It has the size and the device of `logits`."""
        allowed = torch.frombuffer(bytearray(self._matcher.compute_logit_bias()), dtype=torch.uint8)
        self.check()
        return (allowed[: len(logits)] == 0).to(logits.device)

    def ends_with(self, token: int) -> bool:
        """Consumes the token, and returns whether it completes the answer."""
        self._matcher.consume_token(token)
        self.check()
        return self._matcher.is_stopped()

    def check(self) -> None:
        if self._matcher.is_error():
            raise InputError(f"The JSON schema cannot be followed: {self._matcher.get_error():.400}")


class Grammars:
    """Compiles JSON schemas for one tokenizer."""

    def __init__(self, tokenizer: Tokenizer, stop_tokens: frozenset[int]) -> None:
        import llguidance  # here, so that a run with no schema spends no memory on it

        self._llguidance = llguidance
        vocab_size = max(tokenizer.vocabulary_size, len(tokenizer.backend))
        eos_tokens = sorted(token for token in stop_tokens if token < vocab_size)
        try:
            tokenizer_json = tokenizer.backend.backend_tokenizer.to_str()
            self.vocabulary = llguidance.LLTokenizer(tokenizer_json, vocab_size, eos_tokens or None)
        except (AttributeError, ValueError) as error:
            raise InputError(f"llguidance cannot read this model's tokenizer: {error}") from None

    def for_schema(self, schema: dict[str, Any]) -> Grammar:
        limits = self._llguidance.LLParserLimits(max_lexer_states=_MAX_LEXER_STATES, verbose_errors=False)
        try:
            source = self._llguidance.LLMatcher.grammar_from_json_schema(schema, _JSON_OPTIONS)
        except ValueError as error:
            raise InputError(f"The JSON schema is not valid: {error}") from None
        matcher = self._llguidance.LLMatcher(self.vocabulary, source, log_level=0, limits=limits)
        grammar = Grammar(matcher)
        grammar.check()
        return grammar.copy()  # without the matcher that the check made
