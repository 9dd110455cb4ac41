"""The files that belong with a model's weights and config, known by their names."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path

from snugfit.checkpoint.modelcode import code_files

TOKENIZER = (
    "tokenizer.json",
    "tokenizer.[0-9]*.json",  # for one version of transformers
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "tokenizer.model",
    "tokenizer.model.v[0-9]*",
    "sentencepiece.model",
    "sentencepiece.bpe.model",
    "spiece.model",
    "spm.model",
    "tekken.json",
    "tiktoken.model",
    "*.tiktoken",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "emoji.json",
)
TEMPLATES = ("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja")
SETTINGS = (
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
)
# Those that may name code in an auto_map, or hold a path of the machine that saved them.
CONFIGS = ("config.json", "tokenizer_config.json", *SETTINGS)

_SHARD = "-[0-9][0-9][0-9][0-9][0-9]-of-[0-9]*[0-9]"
WEIGHTS = ("model.safetensors", f"model{_SHARD}.safetensors", "pytorch_model.bin", f"pytorch_model{_SHARD}.bin")
INDEXES = ("model.safetensors.index.json", "pytorch_model.bin.index.json")
QUANTIZATION_CONFIGS = (
    "quantize_config.json",
    "quant_config.json",
    "quantization_config.json",
    "hf_quant_config.json",
)
ADAPTER = ("adapter_config.json", "adapter_model.*")
CONSOLIDATED = ("consolidated*.safetensors*", "consolidated*.pth")  # Mistral's and Meta's, which vLLM may prefer

_LEGAL_WORD = r"(LICEN[CS]ES?|NOTICES?|COPYING|COPYRIGHT|PATENTS|USE[-_ ]POLICY|TERMS[-_ ]OF[-_ ]USE|EULA)"
_LEGAL_TOPIC = r"(model|code|weights|third[-_ ]?party|acceptable|agreement|mit|apache[-\d.]*)"
# In capitals the word marks a legal text, whatever else the name says. In lower case it may be license_plates.txt.
_LEGAL_NAMES = (
    re.compile(rf"(.*[-_ ])?{_LEGAL_WORD}(?![-_ ]KEY)([-_ .].*)?"),
    re.compile(rf"({_LEGAL_TOPIC}[-_ ]?)?{_LEGAL_WORD}([-_ ]{_LEGAL_TOPIC})?(\.\w+)?", re.IGNORECASE),
)
_TEXT_SUFFIX = re.compile(r"|\.(?i:md|txt|rst|pdf|html|docx)|\.(?!KEY)[A-Z\d][\w-]*")  # the last as in LICENSE.MIT


def files_named(folder: Path, *patterns: str) -> list[Path]:
    """Relative to the folder. Broken links count, so that none is passed over in silence."""
    directories = {(folder / pattern).parent for pattern in patterns}
    entries = (path.relative_to(folder) for directory in directories for path in directory.glob("[!.]*"))
    return sorted(path for path in entries if is_named(path, patterns) and not (folder / path).is_dir())


def is_named(path: Path, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(path.as_posix(), pattern) for pattern in patterns)


def loading_files(folder: Path) -> list[Path]:
    """What a model needs to load, beside its weights and config."""
    named = files_named(folder, *TOKENIZER, *TEMPLATES, *SETTINGS)
    return sorted({*named, *code_files(folder, files_named(folder, *CONFIGS))})


def legal_files(folder: Path) -> list[Path]:
    """Licences and notices, alone or in a folder such as LICENSES."""
    found: list[Path] = []
    for path in folder.iterdir():
        if any(name.fullmatch(path.name) for name in _LEGAL_NAMES):
            found += path.iterdir() if path.is_dir() else [path]
    texts = (path for path in found if _TEXT_SUFFIX.fullmatch(path.suffix) and not path.name.startswith("."))
    return sorted(path.relative_to(folder) for path in texts if not path.is_dir())
