"""How a weight is quantized."""

from dataclasses import dataclass

from snugfit.utils.units import ceil_div


@dataclass(frozen=True)
class Scheme:
    bits: int
    group_size: int | None  # columns that share a scale; None is a whole row
    kind: str = "int"  # or fp8, nf4, fp4, nvfp4, mxfp4, or float where it is only sparse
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
        if self.block_rows == 1:
            scales = f"groups of {self.group_size}" if self.group_size else "one scale a row"
        else:
            scales = f"blocks of {self.block_rows} by {self.group_size}" if self.block_rows else "one scale a tensor"
        notes = {
            "zero points": not self.symmetric,
            "shuffled groups": self.shuffled,
            "2:4 sparse": self.sparse,
            f"{self.activations} activation scales": self.activations,
        }
        name = f"int{self.bits}" if self.kind == "int" else self.kind
        return ", ".join([name, scales, *(note for note, applies in notes.items() if applies)])
