"""Writes GGUF files for llama.cpp, and checks that their tokenizer gives the same ids as transformers'.

The imports are deferred, so that only runs that write GGUF load the gguf package.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from snugfit.architectures.meta_model import MetaModel
    from snugfit.conversion.compatibility.plan import Plan
    from snugfit.conversion.gguf.language_model import LanguageModel
    from snugfit.conversion.gguf.writer import GgufFile


def language_model_of(source: "MetaModel") -> "LanguageModel":
    from snugfit.conversion.gguf.language_model import LanguageModel

    return LanguageModel(source)


def gguf_file(model: "LanguageModel", plan: "Plan") -> "GgufFile":
    from snugfit.conversion.gguf.writer import GgufFile

    return GgufFile(model, plan)
