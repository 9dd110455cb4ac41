"""One parameter of a model, as a checkpoint stores it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from math import prod
from typing import Any

from snugfit.checkpoint.header import TensorSpec
from snugfit.checkpoint.reader import Checkpoint
from snugfit.config.scheme import Scheme
from snugfit.utils.errors import InputError


@dataclass(frozen=True)
class View:
    """Some rows of another entry, or of its transpose."""

    base: "Entry"
    rows: range
    is_transposed: bool = False


@dataclass(frozen=True)
class Entry:
    name: str  # that it would have in an unquantized checkpoint
    shape: tuple[int, ...]  # the real one, never the packed one
    tensors: tuple[str, ...]  # the names of the stored tensors that hold it
    scheme: Scheme | None = None
    layout: str = "dense"  # selects the reader
    parts: tuple["Entry", ...] = ()  # the pieces that hold its rows, if it is stored split
    first_row: int = 0  # where it starts in a tensor that holds more, such as a stack of experts
    view: View | None = None
    compute: Callable[[], Any] | None = field(default=None, compare=False)  # makes the tensor, if no layout can

    @property
    def stem(self) -> str:
        return self.name.removesuffix(".weight")

    @property
    def stored_stem(self) -> str:
        """What the names of a quantized layer's tensors start with."""
        return self.view.base.stored_stem if self.view else self.stem

    @property
    def is_contiguous(self) -> bool:
        """Whether its rows lie one after another in the stored tensors, from `first_row` on."""
        return not (self.parts or self.view or self.compute)

    @property
    def has_float_rows(self) -> bool:
        """Whether it is in floats, and any row can be read without the others."""
        return self.scheme is None and all(part.is_contiguous for part in self.parts or [self])

    def has(self, suffix: str) -> bool:
        return f"{self.stored_stem}.{suffix}" in self.tensors

    def nbytes(self, checkpoint: Checkpoint) -> int:
        """Its share of the stored tensors' bytes."""
        if self.parts:
            return sum(part.nbytes(checkpoint) for part in self.parts)
        if self.view:
            return self.view.base.nbytes(checkpoint) * prod(self.shape) // prod(self.view.base.shape)
        first = checkpoint.tensors[self.tensors[0]]
        if self.scheme is None:
            return first.nbytes * prod(self.shape) // max(1, prod(first.shape))
        total = sum(checkpoint.tensors[name].nbytes for name in self.tensors)
        if len(self.shape) == 2 and len(first.shape) > 2:  # some rows of a packed stack
            return total * self.shape[0] // prod(first.shape[:2])
        if self.layout == "gguf":
            return total * self.shape[0] // first.shape[0]
        return total


class StoredLayer:
    """The headers of one quantized layer's tensors. A layout claims each tensor that it expects, which checks it."""

    def __init__(self, checkpoint: Checkpoint, stem: str) -> None:
        self.checkpoint = checkpoint
        self.stem = stem
        self.claimed: list[str] = []

    def has(self, suffix: str) -> bool:
        return f"{self.stem}.{suffix}" in self.checkpoint.tensors

    def claim(
        self, suffix: str, dtypes: tuple[str, ...] = (), shape: tuple[int | None, ...] | None = None
    ) -> TensorSpec:
        """Requires a tensor, of one of `dtypes` and of `shape` if given. None in `shape` is any size above zero."""
        name = f"{self.stem}.{suffix}"
        if not self.has(suffix):
            raise InputError(f"{self.checkpoint.folder}: {name} is missing.")
        tensor = self.checkpoint.tensors[name]
        if dtypes and tensor.dtype not in dtypes:
            raise self.error(f"{suffix} is {tensor.dtype}, not {' or '.join(dtypes)}")
        if shape is not None and not _shape_matches(tensor.shape, shape):
            raise self.error(f"{suffix} has shape {list(tensor.shape)}, not {[size or 'any' for size in shape]}")
        if name not in self.claimed:
            self.claimed.append(name)
        return tensor

    def claim_if_present(self, *suffixes: str) -> None:
        for suffix in suffixes:
            if self.has(suffix):
                self.claim(suffix)

    def peek(self, suffix: str, size: int) -> bytes | None:
        """A tensor's first bytes, or None if only the checkpoint's headers are available."""
        return self.checkpoint.peek(f"{self.stem}.{suffix}", size)

    def entry(self, shape: tuple[int, ...], scheme: Scheme, layout: str) -> Entry:
        """The entry that is made of the tensors claimed so far."""
        return Entry(f"{self.stem}.weight", shape, tensors=tuple(self.claimed), scheme=scheme, layout=layout)

    def error(self, cause: str) -> InputError:
        return InputError(f"{self.checkpoint.folder}: {self.stem}: {cause}.")


def _shape_matches(actual: tuple[int, ...], expected: tuple[int | None, ...]) -> bool:
    if len(actual) != len(expected):
        return False
    for size, expected_size in zip(actual, expected, strict=True):
        if size <= 0 or (expected_size and size != expected_size):
            return False
    return True
