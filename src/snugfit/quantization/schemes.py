"""The grid that a scheme stands for."""

from snugfit.config.gguf_types import GgufScheme
from snugfit.config.scheme import Scheme
from snugfit.formats.codecs.tensors import DTYPES
from snugfit.quantization.floats import Float8Grid, Mxfp4Grid, Nvfp4Grid
from snugfit.quantization.grid import Grid, IntegerGrid
from snugfit.quantization.superblocks import SuperblockGrid


def needs_peak(scheme: Scheme) -> bool:
    """Whether the scheme has a scale for the whole tensor, which comes from the largest weight."""
    return scheme.kind == "nvfp4" or scheme.block_rows is None


def grid_of(scheme: Scheme, columns: int, peak: float = 0.0, positive_scales: bool = False) -> Grid:
    """If the scheme `needs_peak`, `peak` must be the largest magnitude in the layers that share a scale."""
    group_size = scheme.group_size or columns
    if isinstance(scheme, GgufScheme) and (scheme.superblock_size or scheme.kind == "iq4"):
        return SuperblockGrid(scheme, group_size)
    scale_dtype = DTYPES[scheme.scale_dtype]
    if scheme.kind == "int":
        return IntegerGrid(
            bits=scheme.bits,
            group_size=group_size,
            scale_dtype=scale_dtype,
            # Kernels that multiply in int8 may misread a negative scale.
            positive_scales=positive_scales or bool(scheme.activations),
            symmetric=scheme.symmetric,
        )
    if scheme.kind == "fp8":
        return Float8Grid(group_size, scale_dtype, block_rows=scheme.block_rows, peak=peak)
    if scheme.kind == "nvfp4":
        return Nvfp4Grid(peak)
    if scheme.kind == "mxfp4":
        return Mxfp4Grid()
    raise ValueError(f"there is no grid for {scheme.kind} weights")
