"""One parameter of a model, as a checkpoint stores it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Scheme:
    bits: int
    group_size: int | None  # None gives a whole row one scale

    def groups(self, columns: int) -> int:
        return columns // self.group_size if self.group_size else 1


@dataclass(frozen=True)
class Entry:
    name: str
    shape: tuple[int, ...]  # the real one, never the packed one
    tensors: tuple[str, ...]
    scheme: Scheme | None = None

    @property
    def stem(self) -> str:
        return self.name.removesuffix(".weight")
