"""How well a model predicts each token of a text, and how far that is from what the first model predicted."""

import math
from dataclasses import dataclass, field
from functools import partial
from typing import IO

import torch
from torch import Tensor

from snugfit.data.windows import Window
from snugfit.engine.prompts import InputProcessor
from snugfit.engine.sequence import Sequence
from snugfit.formats.codecs.tensors import bytes_of
from snugfit.model.vision import IMAGE_TOKEN
from snugfit.utils.progress import ProgressCallback
from snugfit.utils.units import ceil_div

FLOAT16_BYTES = 2
_SLICES = 4  # of each chunk of logits, so that their copies stay within the plan


@dataclass
class ReferenceLogits:
    """The first model's logits, kept on disk and read in the order in which they were written.

    Each row is stored minus its maximum, in float16. That changes a KL by about 1e-7.
    """

    file: IO[bytes]
    vocab_size: int

    def write(self, logits: Tensor) -> None:
        stored = (logits - logits.amax(1, keepdim=True)).clamp_(min=-1e4).half().cpu()
        self.file.write(bytes_of(stored))

    def read(self, rows: int) -> Tensor:
        logits = torch.empty(rows, self.vocab_size, dtype=torch.float16, device="cpu")
        self.file.readinto(bytes_of(logits))  # type: ignore[attr-defined]
        return logits


@dataclass
class TokenMetric:
    """A value for each token, by window."""

    windows: list[list[float]] = field(default_factory=list)

    @property
    def tokens(self) -> int:
        return sum(map(len, self.windows))

    @property
    def mean(self) -> float:
        return sum(map(sum, self.windows)) / self.tokens

    @property
    def stderr(self) -> float | None:
        """The standard error of the mean. It counts windows, since the tokens of one are not independent."""
        mean = self.mean
        windows = [values for values in self.windows if values]
        count = len(windows)
        if count < 2:
            return None
        squares = sum((sum(values) - mean * len(values)) ** 2 for values in windows)
        return math.sqrt(squares * count / (count - 1)) / self.tokens

    def quantile(self, fraction: float) -> float:
        ordered = sorted(value for values in self.windows for value in values)
        return ordered[math.ceil(fraction * self.tokens) - 1]


class Predictions:
    """Scores one model's prediction of every token that follows another. Image tokens are given, not predicted."""

    def __init__(self, *, save_to: ReferenceLogits | None = None, reference: ReferenceLogits | None = None) -> None:
        self.save_to = save_to
        self.reference = reference
        self.loss = TokenMetric()
        self.kl = TokenMetric()
        self.agreement = TokenMetric()

    def run(self, processor: InputProcessor, windows: list[Window], update: ProgressCallback) -> None:
        if self.reference:
            self.reference.file.seek(0)
        for index, window in enumerate(windows):
            update(f"window {index + 1}/{len(windows)}", index / len(windows))
            for metric in (self.loss, self.kl, self.agreement):
                metric.windows.append([])
            prompt = processor.window(window)
            observe = partial(self._observe, window)
            sequence = Sequence(
                prompt.tokens,
                max_tokens=0,
                multimodal_items=prompt.multimodal_items,
                position_ids=prompt.position_ids,
                on_prompt_logits=observe,
            )
            processor.engine.complete([sequence])

    def _observe(self, window: Window, start: int, logits: Tensor) -> None:
        end = min(start + len(logits), len(window) - 1)
        scored = [position for position in range(start, end) if IMAGE_TOKEN not in window[position : position + 2]]
        slice_size = ceil_div(len(logits), _SLICES)
        for first in range(0, len(scored), slice_size):
            positions = scored[first : first + slice_size]
            rows = [position - start for position in positions]
            targets = [window[position + 1] for position in positions]
            self._add(logits[rows], targets)

    def _add(self, logits: Tensor, targets: list[int]) -> None:
        rows = list(range(len(targets)))
        self.loss.windows[-1] += logits.log_softmax(1)[rows, targets].neg().tolist()
        if self.save_to:
            self.save_to.write(logits)
        if self.reference:
            self._compare(logits, self.reference)

    def _compare(self, logits: Tensor, reference: ReferenceLogits) -> None:
        vocab_size = min(reference.vocab_size, logits.shape[1])  # one vocabulary may be padded
        logits = logits[:, :vocab_size]
        expected = reference.read(len(logits))[:, :vocab_size].to(logits.device, torch.float32)
        self.agreement.windows[-1] += (logits.argmax(1) == expected.argmax(1)).tolist()
        expected = expected.log_softmax(1)
        log_ratio = expected - logits.log_softmax(1)
        self.kl.windows[-1] += log_ratio.mul_(expected.exp_()).sum(1).tolist()
