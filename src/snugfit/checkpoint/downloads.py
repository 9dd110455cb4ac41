"""Downloads only the files of a hub model that a job needs. Many hold their weights twice, or a trainer's state."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path

from snugfit.checkpoint import llava
from snugfit.checkpoint.hub import Repository
from snugfit.checkpoint.jsonfile import read_json
from snugfit.utils.errors import InputError

# In the reader's order of preference. An index stands for the shards that it lists.
_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "*.safetensors.index.json",
    "*.safetensors",
    "*.pt",
    "*.bin",
)
_NOT_THE_MODEL = ("training_args*", "optimizer*", "scheduler*", "consolidated*", "adapter_*", llava.PROJECTOR_FILE)
_ADAPTER = ("adapter_model.*",)
_CONFIGS = ("*config.json", "*.index.json", "snugfit.json")
_LARGE_FILE = re.compile(
    r"\.(safetensors|bin|pt|pth|ckpt|pkl|np[yz]|h5|msgpack|ot|gguf|ggml|onnx|onnx_data|tflite|task|nemo"
    r"|zip|tar|gz|zst|parquet|arrow|jsonl|csv|png|jpe?g|gif|webp|mp[34]|mov|wav)$|tfevents",
    re.IGNORECASE,
)
_NEEDED_IN_SUBFOLDERS = ("additional_chat_templates/*.jinja", "*.py", "[Ll][Ii][Cc][Ee][Nn]*/*")


def fetch_configs(repository: Repository) -> None:
    repository.fetch(_matching(_model_files(repository), _CONFIGS))


def fetch_small_files(repository: Repository) -> None:
    small_files = [file for file in _model_files(repository) if not _LARGE_FILE.search(file)]
    repository.fetch({*small_files, *_matching(repository.files, _NEEDED_IN_SUBFOLDERS)})


def fetch_weights(repository: Repository) -> None:
    """Call this after the configs are fetched, because an index names the shards to download."""
    folders = _model_folders(repository)
    weights = [file for folder in folders for file in _weights_in(repository, folder)]
    adapter = _matching(repository.files, ["adapter_model.safetensors"]) or _matching(repository.files, _ADAPTER)
    has_all_weights = bool(weights or adapter) and set(weights) <= set(repository.files)
    if repository.failure and not has_all_weights:
        raise InputError(f"The cache lacks weights of {repository.name}. {repository.failure}")
    extras = _matching(repository.files, [llava.PROJECTOR_FILE, "non_lora_trainables.bin"])
    repository.fetch({*weights, *adapter, *extras}.intersection(repository.files))


def _weights_in(repository: Repository, folder: Path) -> list[str]:
    names = [Path(file).name for file in repository.files if Path(file).parent == folder]
    names = sorted(set(names) - set(_matching(names, _NOT_THE_MODEL)))
    named = _config(repository).get("transformers_weights")
    patterns = [named, *_WEIGHTS] if isinstance(named, str) else _WEIGHTS
    chosen: list[str] = []
    for pattern in patterns:
        chosen = _matching(names, [pattern])
        if chosen:
            break
    if len(chosen) == 1 and chosen[0].endswith(".json"):
        weight_map = read_json(repository.folder / folder / chosen[0]).get("weight_map")
        chosen = [str(shard) for shard in weight_map.values()] if isinstance(weight_map, dict) else []
    return [(folder / name).as_posix() for name in chosen]


def _model_files(repository: Repository) -> list[str]:
    folders = _model_folders(repository)
    return [file for file in repository.files if Path(file).parent in folders]


def _model_folders(repository: Repository) -> list[Path]:
    """The original LLaVA layout may keep its vision encoder in a subfolder."""
    vision_encoder = _config(repository).get("mm_vision_tower")
    return [Path(), Path(vision_encoder)] if isinstance(vision_encoder, str) else [Path()]


def _config(repository: Repository) -> dict[str, object]:
    path = repository.folder / "config.json"
    return read_json(path) if path.is_file() else {}


def _matching(files: Iterable[str], patterns: Iterable[str]) -> list[str]:
    return [file for file in files if any(fnmatchcase(file, pattern) for pattern in patterns)]
