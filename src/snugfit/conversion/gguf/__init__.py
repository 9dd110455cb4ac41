"""Formats that snugfit writes and does not read."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from snugfit.architectures.meta_model import MetaModel
    from snugfit.conversion.compatibility.plan import Plan
    from snugfit.conversion.gguf.writer import GgufFile


def gguf_file(source: "MetaModel", plan: "Plan") -> "GgufFile":
    """The gguf package is imported only by runs that need it."""
    from snugfit.conversion.gguf.writer import GgufFile

    return GgufFile(source, plan)
