"""The files that belong with a model's weights and config, known by their names."""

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
# The links to a GGUF's files, in the folder that is made for it. They must not look like GGUF files to choose from.
GGUF_WEIGHTS = "gguf-part-{:05}"
GGUF_PROJECTOR = "gguf-projector"
SMOOTHED = "_smoothed"  # a key of the config: the inputs of layers are scaled unlike the original model's
FROM_GGUF = "from_gguf"  # a key of the tokenizer's config: its tokenizer.json is to be taken as it is
ADAPTER = ("adapter_config.json", "adapter_model.*")
CONSOLIDATED = ("consolidated*.safetensors*", "consolidated*.pth")  # Mistral's and Meta's, which vLLM may prefer


def files_named(folder: Path, *patterns: str) -> list[Path]:
    """The matching files, as relative paths. Broken links are included, so that none is skipped silently."""
    directories = {(folder / pattern).parent for pattern in patterns}
    entries = (path.relative_to(folder) for directory in directories for path in directory.glob("[!.]*"))
    return sorted(path for path in entries if is_named(path, patterns) and not (folder / path).is_dir())


def is_named(path: Path, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(path.as_posix(), pattern) for pattern in patterns)


def loading_files(folder: Path) -> list[Path]:
    """What a model needs to load, beside its weights and config."""
    named = files_named(folder, *TOKENIZER, *TEMPLATES, *SETTINGS)
    return sorted({*named, *code_files(folder, files_named(folder, *CONFIGS))})


def is_gguf_folder(folder: Path) -> bool:
    return (folder / GGUF_WEIGHTS.format(0)).is_symlink()


def gguf_links(folder: Path) -> list[str]:
    return sorted(path.name for path in folder.glob("gguf-*") if path.is_symlink())
