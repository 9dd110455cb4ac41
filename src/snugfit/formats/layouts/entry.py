"""One parameter of a model, as a checkpoint stores it."""

from dataclasses import dataclass

from snugfit.checkpoint.header import TensorSpec
from snugfit.checkpoint.reader import Checkpoint
from snugfit.config.scheme import Scheme
from snugfit.utils.errors import InputError


@dataclass(frozen=True)
class Entry:
    name: str
    shape: tuple[int, ...]  # the real one, never the packed one
    tensors: tuple[str, ...]
    scheme: Scheme | None = None
    layout: str = "dense"  # which reader takes it
    parts: tuple["Entry", ...] = ()  # where a fused layer is stored split
    first_row: int = 0  # where one tensor holds many experts

    @property
    def stem(self) -> str:
        return self.name.removesuffix(".weight")

    def has(self, part: str) -> bool:
        return f"{self.stem}.{part}" in self.tensors


class Layer:
    """The tensors of one quantized layer, checked as a layout asks for them."""

    def __init__(self, checkpoint: Checkpoint, stem: str) -> None:
        self.checkpoint, self.stem = checkpoint, stem
        self.claimed: dict[str, None] = {}

    def has(self, part: str) -> bool:
        return f"{self.stem}.{part}" in self.checkpoint.tensors

    def take(self, part: str, dtypes: tuple[str, ...] = (), shape: tuple[int | None, ...] | None = None) -> TensorSpec:
        """None in `shape` is any size above zero."""
        name = f"{self.stem}.{part}"
        if not self.has(part):
            raise InputError(f"{self.checkpoint.folder}: {name} is missing.")
        tensor = self.checkpoint.tensors[name]
        if dtypes and tensor.dtype not in dtypes:
            raise self.error(f"{part} is {tensor.dtype}, not {' or '.join(dtypes)}")
        if shape is not None and not (
            len(shape) == len(tensor.shape)
            and all(0 < real == (size or real) for size, real in zip(shape, tensor.shape, strict=True))
        ):
            raise self.error(f"{part} has shape {list(tensor.shape)}, not {[size or 'any' for size in shape]}")
        self.claimed[name] = None
        return tensor

    def take_any(self, *parts: str) -> None:
        for part in filter(self.has, parts):
            self.take(part)

    def peek(self, part: str, size: int) -> bytes | None:
        return self.checkpoint.peek(f"{self.stem}.{part}", size)

    def entry(self, shape: tuple[int, ...], scheme: Scheme, layout: str) -> Entry:
        return Entry(f"{self.stem}.weight", shape, tuple(self.claimed), scheme, layout)

    def error(self, cause: str) -> InputError:
        return InputError(f"{self.checkpoint.folder}: {self.stem}: {cause}.")
