"""The grid that a scheme stands for."""

from snugfit.config.scheme import Scheme
from snugfit.formats.codecs.tensors import DTYPES
from snugfit.quantization.floats import Float8Grid, Mxfp4Grid, Nvfp4Grid
from snugfit.quantization.grid import Grid, IntegerGrid


def needs_peak(scheme: Scheme) -> bool:
    return scheme.kind == "nvfp4" or scheme.block_rows is None


def grid_of(scheme: Scheme, columns: int, peak: float = 0.0, positive_scales: bool = False) -> Grid:
    """`peak` is the largest magnitude among the layers that share a scale, where `needs_peak`."""
    size, dtype = scheme.group_size or columns, DTYPES[scheme.scale_dtype]
    if scheme.kind == "int":
        # Kernels that multiply in int8 may misread a negative scale.
        return IntegerGrid(scheme.bits, size, dtype, positive_scales or bool(scheme.activations), scheme.symmetric)
    if scheme.kind == "fp8":
        return Float8Grid(size, dtype, scheme.block_rows, peak)
    return Nvfp4Grid(peak) if scheme.kind == "nvfp4" else Mxfp4Grid()
