"""How a weight is quantized."""

from dataclasses import dataclass

from snugfit.utils.units import ceil_div


@dataclass(frozen=True)
class Scheme:
    bits: int
    group_size: int | None  # columns that share a scale; None is a whole row
    kind: str = "int"  # or fp8, nf4, fp4, nvfp4, mxfp4, iq4, or float where it is only sparse
    scale_dtype: str = "F16"
    symmetric: bool = True
    shuffled: bool = False  # a group's columns are not adjacent
    block_rows: int | None = 1  # rows that share a scale; None is all
    sparse: bool = False  # stored as 2 of every 4
    activations: str | None = None  # static or dynamic, where engines quantize them too
    activation_config: str | None = None  # compressed-tensors' own description of that, as JSON

    def groups(self, columns: int) -> int:
        return ceil_div(columns, self.group_size or columns)

    def scale_shape(self, rows: int, columns: int) -> tuple[int, int]:
        return ceil_div(rows, self.block_rows or rows), self.groups(columns)

    def __str__(self) -> str:
        parts = [f"int{self.bits}" if self.kind == "int" else self.kind]
        if self.block_rows == 1:
            parts.append(f"groups of {self.group_size}" if self.group_size else "one scale a row")
        elif self.block_rows:
            parts.append(f"blocks of {self.block_rows} by {self.group_size}")
        else:
            parts.append("one scale a tensor")
        if not self.symmetric:
            parts.append("zero points")
        if self.shuffled:
            parts.append("shuffled groups")
        if self.sparse:
            parts.append("2:4 sparse")
        if self.activations:
            parts.append(f"{self.activations} activation scales")
        return ", ".join(parts)
