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

HALF_BYTES = 2
_PIECES = 4  # of each chunk of logits, so that their copies stay within the plan


@dataclass
class FirstLogits:
    """On disk, and read in the order written. Less their largest, 16 bits change a KL by about 1e-7."""

    file: IO[bytes]
    width: int

    def write(self, logits: Tensor) -> None:
        self.file.write(bytes_of((logits - logits.amax(1, keepdim=True)).clamp_(min=-1e4).half().cpu()))

    def read(self, rows: int) -> Tensor:
        logits = torch.empty(rows, self.width, dtype=torch.float16, device="cpu")
        self.file.readinto(bytes_of(logits))  # type: ignore[attr-defined]
        return logits


@dataclass
class Measure:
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
        """Tokens of one window are not independent, so windows are what is counted."""
        mean, residuals = self.mean, [values for values in self.windows if values]
        if (count := len(residuals)) < 2:
            return None
        squares = sum((sum(values) - mean * len(values)) ** 2 for values in residuals)
        return math.sqrt(squares * count / (count - 1)) / self.tokens

    def percentile(self, share: float) -> float:
        return sorted(value for values in self.windows for value in values)[math.ceil(share * self.tokens) - 1]


class Predictions:
    """Of every token that follows another. Pictures are given, and not predicted."""

    def __init__(self, *, keep: FirstLogits | None = None, against: FirstLogits | None = None) -> None:
        self.keep, self.against = keep, against
        self.loss, self.kl, self.agreement = Measure(), Measure(), Measure()

    def make(self, prompts: InputProcessor, windows: list[Window], update: ProgressCallback) -> None:
        if self.against:
            self.against.file.seek(0)
        for index, window in enumerate(windows):
            update(f"window {index + 1}/{len(windows)}", index / len(windows))
            for measure in (self.loss, self.kl, self.agreement):
                measure.windows.append([])
            prompt = prompts.window(window)
            sequence = Sequence(
                prompt.tokens, 0, multimodal_items=prompt.multimodal_items, observe=partial(self._observe, window)
            )
            prompts.engine.complete([sequence])

    def _observe(self, window: Window, start: int, logits: Tensor) -> None:
        places = range(start, min(start + len(logits), len(window) - 1))
        judged = [place for place in places if IMAGE_TOKEN not in window[place : place + 2]]
        step = ceil_div(len(logits), _PIECES)
        for own in (judged[first : first + step] for first in range(0, len(judged), step)):
            self._add(logits[[place - start for place in own]], [window[place + 1] for place in own])

    def _add(self, logits: Tensor, targets: list[int]) -> None:
        self.loss.windows[-1] += logits.log_softmax(1)[list(range(len(targets))), targets].neg().tolist()
        if self.keep:
            self.keep.write(logits)
        if self.against:
            width = min(self.against.width, logits.shape[1])  # one vocabulary may be padded
            theirs = self.against.read(len(logits))[:, :width].to(logits.device, torch.float32)
            self.agreement.windows[-1] += (logits[:, :width].argmax(1) == theirs.argmax(1)).tolist()
            theirs = theirs.log_softmax(1)
            self.kl.windows[-1] += (theirs - logits[:, :width].log_softmax(1)).mul_(theirs.exp_()).sum(1).tolist()
