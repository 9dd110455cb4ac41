"""One request as it passes through the engine."""

import random
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor

from snugfit.engine.sampler import Sampling


@dataclass(eq=False)
class Sequence:
    tokens: list[int]  # the prompt, then the answer so far
    max_tokens: int
    sampling: Sampling = field(default_factory=Sampling)
    stop_tokens: frozenset[int] = frozenset()
    chance: random.Random = field(default_factory=random.Random)
    images: Tensor | None = None  # a row for each IMAGE in the prompt
    # Is shown the logits after each token of the prompt, a few rows at a time, with the first one's position.
    observe: Callable[[int, Tensor], None] | None = None

    def __post_init__(self) -> None:
        self.tokens = list(self.tokens)
        self.prompt_tokens = len(self.tokens)
        self.pages: list[int] = []
        self.ring: list[int] = []
        self.observed = 0
        self.cached = 0  # tokens whose keys and values are in the pages
        self.finish_reason: str | None = None
        self.error: Exception | None = None
        self.created_at = self.first_token_at = self.last_token_at = time.perf_counter()

    @property
    def answer(self) -> list[int]:
        return self.tokens[self.prompt_tokens :]

    def append(self, token: int) -> None:
        self.tokens.append(token)
        generated = len(self.tokens) - self.prompt_tokens
        self.last_token_at = time.perf_counter()
        if generated == 1:
            self.first_token_at = self.last_token_at
        if token in self.stop_tokens:
            self.finish_reason = "stop"
        elif generated == self.max_tokens:
            self.finish_reason = "length"
