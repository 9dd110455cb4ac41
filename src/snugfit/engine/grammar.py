"""Structured output: llguidance says which tokens keep an answer to a JSON schema, a regex, a choice or a grammar."""

import json
from collections.abc import Iterable
from functools import cached_property
from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from snugfit.model.tokenizer import Tokenizer
from snugfit.utils.errors import InputError

_MAX_LEXER_STATES = 20_000  # of about 1 KiB each
# With free whitespace, a small model may write nothing else.
_JSON_OPTIONS: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_NAMES = {"json": "JSON schema", "regex": "regex", "choice": "choice", "grammar": "grammar"}


class Structure(NamedTuple):
    """As in vLLM's `structured_outputs`. A grammar is in GBNF or Lark."""

    kind: Literal["json", "regex", "choice", "grammar"]
    definition: Any


class Constraint(Protocol):
    """Limits the tokens of one answer."""

    def forbidden_mask(self, vocab_size: int) -> Tensor | None:
        """On the host: True for each token that may not come next. None if any may."""

    def ends_with(self, token: int) -> bool:
        """Consumes the token, and returns whether it completes the answer."""


class Grammar:
    """How far one answer has come in its structure."""

    def __init__(self, initial_matcher: Any, name: str) -> None:
        self._initial_matcher = initial_matcher
        self._name = name

    @cached_property
    def _matcher(self) -> Any:
        """It is copied on first use, so that a waiting sequence holds none."""
        return self._initial_matcher.deep_copy()

    def copy(self) -> "Grammar":
        """Returns the same grammar in its initial state."""
        return Grammar(self._initial_matcher, self._name)

    def allows(self, first_token: int) -> bool:
        return self._initial_matcher.deep_copy().validate_tokens([first_token]) == 1

    def forbidden_mask(self, vocab_size: int) -> Tensor:
        allowed = torch.frombuffer(bytearray(self._matcher.compute_logit_bias()), dtype=torch.uint8)
        _check(self._matcher, self._name)
        return allowed[:vocab_size] == 0

    def ends_with(self, token: int) -> bool:
        self._matcher.consume_token(token)
        _check(self._matcher, self._name)
        return self._matcher.is_stopped()


class Grammars:
    """Compiles structures for one tokenizer."""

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

    def compile(self, structure: Structure) -> Grammar:
        """This may take seconds, for most of which it releases the GIL."""
        name = _NAMES[structure.kind]
        try:
            source = self._source(structure)
        except (ValueError, TypeError) as error:
            raise InputError(f"The {name} is not valid: {error!s:.400}") from None
        limits = self._llguidance.LLParserLimits(max_lexer_states=_MAX_LEXER_STATES, verbose_errors=False)
        matcher = self._llguidance.LLMatcher(self.vocabulary, source, log_level=0, limits=limits)
        _check(matcher, name)
        return Grammar(matcher, name)

    def _source(self, structure: Structure) -> str:
        if structure.kind == "json":
            return self._llguidance.LLMatcher.grammar_from_json_schema(structure.definition, _JSON_OPTIONS)
        if structure.kind == "choice":
            return self._llguidance.grammar_from("choice", json.dumps(structure.definition))
        return self._llguidance.grammar_from(structure.kind, structure.definition)


def mask_of(tokens: Iterable[int], vocab_size: int) -> Tensor:
    """Forbids only these tokens."""
    mask = torch.zeros(vocab_size, dtype=torch.bool, device="cpu")
    mask[[token for token in tokens if token < vocab_size]] = True
    return mask


def _check(matcher: Any, name: str) -> None:
    if matcher.is_error():
        raise InputError(f"The {name} cannot be followed: {matcher.get_error():.400}")
