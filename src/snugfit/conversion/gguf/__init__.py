"""Writes GGUF files for llama.cpp, and checks that their tokenizer gives the same ids as transformers'."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from snugfit.architectures.meta_model import MetaModel
    from snugfit.conversion.compatibility.plan import Plan
    from snugfit.conversion.gguf.writer import GgufFile


def gguf_file(source: "MetaModel", plan: "Plan") -> "GgufFile":
    """Makes a `GgufFile`. The import is deferred, so that only runs that write GGUF load the gguf package."""
    from snugfit.conversion.gguf.writer import GgufFile

    return GgufFile(source, plan)
