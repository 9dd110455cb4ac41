"""One request as it passes through the engine."""

import hashlib
import random
import time
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor

from snugfit.config.constants import PAGE_SIZE
from snugfit.engine.grammar import Grammar
from snugfit.engine.sampler import Logprob, SamplingParams


@dataclass(frozen=True, eq=False)
class MultimodalItem:
    """A picture or tile in a prompt. Its features are computed when a step reaches it, so one that waits has none."""

    digest: bytes
    places: range  # from its first IMAGE to its last
    features: Callable[[], Tensor]


@dataclass(eq=False)
class Sequence:
    tokens: list[int]  # the prompt, then the answer so far
    max_tokens: int
    sampling: SamplingParams = field(default_factory=SamplingParams)
    stop_tokens: frozenset[int] = frozenset()
    rng: random.Random = field(default_factory=random.Random)
    multimodal_items: tuple[MultimodalItem, ...] = ()
    min_tokens: int = 0
    grammar: Grammar | None = None
    num_logprobs: int | None = None  # the likeliest tokens that each score lists; None keeps no scores
    # Is shown the logits after each token of the prompt, a few rows at a time, with the first one's position.
    observe: Callable[[int, Tensor], None] | None = None
    ends_with: Callable[[int], bool] | None = None  # is shown each token of the answer, and may end it
    salt: bytes = b""  # only sequences with the same salt share pages

    def __post_init__(self) -> None:
        self.tokens = list(self.tokens)
        self.prompt_tokens = len(self.tokens)
        self.pages: list[int] = []
        self.sliding_pages: list[int] = []
        self.num_computed_tokens = 0  # tokens whose keys and values are in the pages
        self.num_cached_tokens = self.observed = 0
        self.features: dict[MultimodalItem, Tensor] = {}
        self.logprobs: list[Logprob] = []
        self.finish_reason: str | None = None
        self.error: Exception | None = None
        self.created_at = self.first_token_at = self.last_token_at = time.perf_counter()
        self._keys = [hashlib.sha256(self.salt).digest()]

    @property
    def answer(self) -> list[int]:
        return self.tokens[self.prompt_tokens :]

    @property
    def skippable(self) -> int:
        """The first tokens, whose logits no one waits for."""
        is_watched = self.observe and self.observed < self.prompt_tokens
        return self.observed if is_watched else len(self.tokens) - 1

    @property
    def unencoded_starts(self) -> list[int]:
        """Where each sight begins that has yet to pass through the tower."""
        ahead = (
            multimodal_item
            for multimodal_item in self.multimodal_items
            if multimodal_item.places.stop > self.num_computed_tokens and multimodal_item not in self.features
        )
        return [max(self.num_computed_tokens, multimodal_item.places.start) for multimodal_item in ahead]

    def page_key(self, index: int) -> bytes:
        """Stands for every token and picture up to the end of that page."""
        for page in range(len(self._keys) - 1, index + 1):
            images = b"".join(
                multimodal_item.digest
                for multimodal_item in self.multimodal_items
                if multimodal_item.places.start // PAGE_SIZE == page
            )
            tokens = array("q", self.tokens[page * PAGE_SIZE : (page + 1) * PAGE_SIZE]).tobytes()
            self._keys.append(hashlib.sha256(self._keys[-1] + tokens + images).digest())
        return self._keys[index + 1]

    def append(self, token: int) -> None:
        self.tokens.append(token)
        generated = len(self.tokens) - self.prompt_tokens
        self.last_token_at = time.perf_counter()
        if generated == 1:
            self.first_token_at = self.last_token_at
        if (
            (self.ends_with and self.ends_with(token))
            or token in self.stop_tokens
            or (self.grammar and self.grammar.ends_with(token))
        ):
            self.finish_reason = "stop"
        elif generated == self.max_tokens:
            self.finish_reason = "length"
