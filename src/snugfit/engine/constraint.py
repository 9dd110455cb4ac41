"""Holds a chat's answer to its grammar and its thinking budget. The grammar binds neither reasoning nor tool calls."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from snugfit.chat.answer_format import ReasoningFormat
from snugfit.chat.answer_parser import AnswerStart
from snugfit.engine.grammar import Grammar, mask_of
from snugfit.engine.text import AnswerText


@dataclass(frozen=True)
class AnswerRules:
    """A model's markup as tokens, each of which may be empty, and the budget."""

    reasoning_open: list[int]
    reasoning_close: list[int]
    resume: list[int]
    content_open: list[int]
    call_starts: list[list[int]]
    budget: int | None

    @classmethod
    def of(
        cls,
        reasoning: ReasoningFormat | None,
        call_starts: list[str],
        budget: int | None,
        encode: Callable[[str], list[int]],
    ) -> "AnswerRules":
        reasoning = reasoning or ReasoningFormat("", "")
        return cls(
            reasoning_open=encode(reasoning.open),
            reasoning_close=encode(reasoning.close),
            resume=encode(reasoning.resume),
            content_open=encode(reasoning.content_open),
            call_starts=[encode(start) for start in call_starts],
            budget=budget,
        )


class _Route(NamedTuple):
    """Tokens that the answer may go on with, and what to do after the last of them."""

    tokens: list[int]
    then: Callable[["AnswerConstraint"], None]


class AnswerConstraint:
    """At each token the answer is free, or follows one of some routes, or follows the grammar, or may do either."""

    def __init__(self, rules: AnswerRules, start: AnswerStart, grammar: Grammar | None, text: AnswerText) -> None:
        self._rules = rules
        self._grammar = grammar
        self._text = text
        self._routes: list[_Route] = []
        self._follows_grammar = False
        if start.is_reasoning:
            self._enforce_budget()
        elif start.continues_text:
            self._begin_text()
        elif grammar:
            self._begin_message(start.may_reason)

    def forbidden_mask(self, vocab_size: int) -> Tensor | None:
        if self._grammar and self._follows_grammar:
            mask = self._grammar.forbidden_mask(vocab_size)
        elif self._routes:
            mask = torch.ones(vocab_size, dtype=torch.bool, device="cpu")
        elif self._grammar and self._text.is_reasoning:  # the answer is still to come
            mask = mask_of(self._text.stop_tokens, vocab_size)
        else:
            return None
        mask[[route.tokens[0] for route in self._routes]] = False
        return mask

    def ends_with(self, token: int) -> bool:
        was_reasoning = self._text.is_reasoning
        self._text.add([token], is_last=False)
        self._routes = [_Route(route.tokens[1:], route.then) for route in self._routes if route.tokens[0] == token]
        if self._routes:
            self._follows_grammar = False
            self._follow(self._routes)
        elif self._grammar and self._follows_grammar:
            return self._grammar.ends_with(token)
        elif was_reasoning and not self._text.is_reasoning and self._grammar:
            self._resume()
        if self._text.is_reasoning and not self._routes:
            self._enforce_budget()
        return False

    def _follow(self, routes: list[_Route]) -> None:
        finished = [route for route in routes if not route.tokens]
        self._routes = [] if finished else routes
        if finished:
            finished[0].then(self)

    def _enforce_budget(self) -> None:
        budget = self._rules.budget
        if budget is not None and self._text.num_reasoning_tokens >= budget:
            self._follow([_Route(self._rules.reasoning_close, AnswerConstraint._resume)])

    def _resume(self) -> None:
        self._follow([_Route(self._rules.resume, lambda self: self._begin_message(may_reason=False))])

    def _begin_message(self, may_reason: bool) -> None:
        rules = self._rules
        routes = [_Route(tokens, AnswerConstraint._go_free) for tokens in rules.call_starts]
        if may_reason and rules.reasoning_open:
            routes.append(_Route(rules.reasoning_open, AnswerConstraint._go_free))
        if rules.content_open:
            self._routes = [*routes, _Route(rules.content_open, AnswerConstraint._begin_text)]
        elif self._grammar:
            # Where markup of several tokens begins as the text may, it is taken for the text.
            first_tokens = {route.tokens[0] for route in routes}
            text_starts = set(filter(self._grammar.allows, first_tokens))
            self._routes = [route for route in routes if len(route.tokens) == 1 or route.tokens[0] not in text_starts]
            self._begin_text()

    def _begin_text(self) -> None:
        self._follows_grammar = True

    def _go_free(self) -> None:
        self._follows_grammar = False
