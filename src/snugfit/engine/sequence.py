"""The state of one request in the engine, and the part of it that one step computes."""

import hashlib
import itertools
import random
import time
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from torch import Tensor

from snugfit.config.constants import PAGE_SIZE
from snugfit.engine.grammar import Constraint
from snugfit.engine.logprobs import Logprob
from snugfit.engine.sampling_params import SamplingParams
from snugfit.model.encoded_images import EncodedImages
from snugfit.model.forward_context import ScheduledSequence

_ids = itertools.count(1)


@dataclass(frozen=True, eq=False)
class MultimodalItem:
    """An image in a prompt, or one of its tiles, or a whole prompt that cannot be taken apart.

    It is encoded when a step reaches it, so a waiting sequence holds no features.
    """

    digest: bytes
    positions: range  # of its IMAGE_TOKENs, and of the special tokens around them
    encode: Callable[[], EncodedImages]  # for the tokens at `positions`


@dataclass(eq=False)
class Sequence:
    tokens: list[int]  # the prompt, then the answer so far
    max_tokens: int  # of the answer; 0 runs only the prefill
    sampling: SamplingParams = field(default_factory=SamplingParams)
    stop_tokens: frozenset[int] = frozenset()
    rng: random.Random = field(default_factory=random.Random)
    multimodal_items: tuple[MultimodalItem, ...] = ()  # in order of position
    position_ids: list[list[int]] | None = None  # with M-RoPE, the prompt's positions on each axis
    min_tokens: int = 0
    grammar: Constraint | None = None
    num_logprobs: int | None = None  # top tokens to list for each token of the answer; None keeps no logprobs
    # Called with a position and the prompt's logits from there on, a few rows at a time.
    on_prompt_logits: Callable[[int, Tensor], None] | None = None
    ends_with: Callable[[int], bool] | None = None  # called with each token of the answer; True ends it
    cache_salt: bytes = b""  # only sequences with the same salt share cached pages
    adapter: int = 0  # its slot. Sequences of different adapters share nothing that is cached.

    def __post_init__(self) -> None:
        self.id = next(_ids)
        self.tokens = list(self.tokens)
        self.num_prompt_tokens = len(self.tokens)

        self.is_active = False  # from when the scheduler is given it, until it ends or is cancelled
        self.pending_row: int | None = None  # of its next token on the device, while the host has yet to see that
        self.pages: list[int] = []
        self.sliding_pages: list[int] = []
        self.snapshot_positions: list[int] = []  # at which its prefill pauses for a snapshot, ascending
        self.num_computed_tokens = 0  # whose keys and values are in the KV cache
        self.num_cached_tokens = 0  # that came from the prefix cache
        self.num_observed_tokens = 0  # prompt tokens whose logits `on_prompt_logits` has had, or does not want
        self.encoder_cache: dict[MultimodalItem, EncodedImages] = {}  # an image that prefill has yet to finish
        salt = self.adapter.to_bytes(4, "little") + self.cache_salt
        self._page_hashes = [hashlib.sha256(salt).digest()]  # that of the salt, then one for each page
        self._uniforms = array("d")  # one for each token of the answer

        self.logprobs: list[Logprob] = []
        self.finish_reason: str | None = None
        self.error: Exception | None = None
        self.created_at = time.perf_counter()
        self.first_token_at = self.created_at
        self.last_token_at = self.created_at

    @property
    def answer(self) -> list[int]:
        return self.tokens[self.num_prompt_tokens :]

    @property
    def num_tokens(self) -> int:
        """Those to compute. A pending token is one, unless it will be the last."""
        num_known = len(self.tokens)
        if self.pending_row is None or num_known + 1 - self.num_prompt_tokens == self.max_tokens:
            return num_known
        return num_known + 1

    @property
    def must_go_on(self) -> bool:
        return self.num_tokens < self.num_prompt_tokens + self.min_tokens

    @property
    def max_cached_tokens(self) -> int:
        """How many tokens may come from the prefix cache. A token whose logits are needed must be computed."""
        if self.on_prompt_logits and self.num_observed_tokens < self.num_prompt_tokens:
            return self.num_observed_tokens
        return len(self.tokens) - 1

    def uniform(self) -> float:
        """The random number for the next token. A step that is interrupted and run again gets the same."""
        index = self.num_tokens - self.num_prompt_tokens
        while len(self._uniforms) <= index:
            self._uniforms.append(self.rng.random())
        return self._uniforms[index]

    def scheduled_until(self, end: int) -> ScheduledSequence:
        start = self.num_computed_tokens
        position_ids = None
        if self.position_ids:
            # After the prompt, each axis goes on from its last position.
            beyond_prompt = start - self.num_prompt_tokens + 1
            position_ids = [axis[start:end] or [axis[-1] + beyond_prompt] for axis in self.position_ids]
        tokens = self.tokens[start:end]
        is_pending = end > len(self.tokens)
        if is_pending:
            tokens.append(0)
        return ScheduledSequence(
            tokens=tokens,
            token_row=self.pending_row if is_pending else None,
            start=start,
            seq_len=self.num_tokens,
            pages=self.pages,
            sliding_pages=self.sliding_pages,
            id=self.id,
            position_ids=position_ids,
            adapter=self.adapter,
        )

    def append(self, token: int) -> None:
        """Adds a token to the answer, and sets `finish_reason` if it is the last."""
        self.tokens.append(token)
        num_generated = len(self.tokens) - self.num_prompt_tokens
        self.last_token_at = time.perf_counter()
        if num_generated == 1:
            self.first_token_at = self.last_token_at
        if (
            (self.ends_with and self.ends_with(token))
            or token in self.stop_tokens
            or (self.grammar and self.grammar.ends_with(token))
        ):
            self.finish_reason = "stop"
        elif num_generated == self.max_tokens:
            self.finish_reason = "length"

    def page_hash(self, index: int) -> bytes:
        """The page's key in the prefix cache: a hash of every token and image up to its end."""
        for page in range(len(self._page_hashes) - 1, index + 1):
            start = page * PAGE_SIZE
            tokens = array("q", self.tokens[start : start + PAGE_SIZE])
            content = self._page_hashes[-1] + tokens.tobytes()
            for item in self.multimodal_items:
                if item.positions.start // PAGE_SIZE == page:
                    content += item.digest
            self._page_hashes.append(hashlib.sha256(content).digest())
        return self._page_hashes[index + 1]

    def unencoded_image_starts(self) -> list[int]:
        """The positions, in order, at which prefill will need the vision encoder."""
        starts = []
        for item in self.multimodal_items:
            if item.positions.stop > self.num_computed_tokens and item not in self.encoder_cache:
                starts.append(max(self.num_computed_tokens, item.positions.start))
        return starts

    def encode_images_until(self, end: int) -> int:
        """Encodes the images that the uncomputed tokens before `end` reach.

        Returns where the step must end: an image whose tokens see each other cannot be cut short.
        """
        for item in self.multimodal_items:
            if item.positions.stop <= self.num_computed_tokens or item.positions.start >= end:
                continue
            if item not in self.encoder_cache:
                self.encoder_cache[item] = item.encode()
            end = item.positions.start + self.encoder_cache[item].step_end(end - item.positions.start)
        return end

    def drop_computed_images(self) -> None:
        for item in list(self.encoder_cache):
            if item.positions.stop <= self.num_computed_tokens:
                del self.encoder_cache[item]

    def split_at_images(self, scheduled: ScheduledSequence) -> list[ScheduledSequence]:
        """Cuts the scheduled tokens into runs of text and of encoded images."""
        if not self.encoder_cache:
            return [scheduled]
        runs = []
        position = scheduled.start
        for item, encoded in self.encoder_cache.items():
            start = max(position, item.positions.start)
            end = min(scheduled.end, item.positions.stop)
            images = encoded.part(range(start - item.positions.start, end - item.positions.start))
            if position < start:
                runs.append(scheduled.part(position, start))
            runs.append(replace(scheduled.part(start, end), images=images))
            position = end
        if position < scheduled.end:
            runs.append(scheduled.part(position, scheduled.end))
        return runs
