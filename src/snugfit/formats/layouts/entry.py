"""One parameter of a model, as a checkpoint stores it."""

from dataclasses import dataclass

from snugfit.checkpoint.header import TensorSpec
from snugfit.checkpoint.reader import Checkpoint
from snugfit.config.scheme import Scheme
from snugfit.utils.errors import InputError


@dataclass(frozen=True)
class Entry:
    name: str  # that it would have in an unquantized checkpoint
    shape: tuple[int, ...]  # the real one, never the packed one
    tensors: tuple[str, ...]  # the names of the stored tensors that hold it
    scheme: Scheme | None = None
    layout: str = "dense"  # selects the reader
    parts: tuple["Entry", ...] = ()  # the pieces of a fused layer that is stored split
    first_row: int = 0  # where it starts in a tensor that holds many experts

    @property
    def stem(self) -> str:
        return self.name.removesuffix(".weight")

    @property
    def is_contiguous(self) -> bool:
        """Whether its rows lie one after another in one stored tensor, from `first_row` on."""
        return not self.parts

    def has(self, suffix: str) -> bool:
        return f"{self.stem}.{suffix}" in self.tensors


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
