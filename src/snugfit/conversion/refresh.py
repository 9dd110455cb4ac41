"""`convert --refresh-from`: the same weights, with a source's newer tokenizer, template and generation config."""

import logging
import os
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from snugfit.checkpoint.jsonfile import read_json, write_json
from snugfit.checkpoint.locate import WEIGHT_FILES, locate_without_weights
from snugfit.checkpoint.output import check_disk, check_output, staged
from snugfit.checkpoint.reader import CONFIG
from snugfit.checkpoint.sidefiles import copy_side_files, find_side_files
from snugfit.errors import InputError
from snugfit.model.skeleton import Skeleton
from snugfit.model.tokenizer import Tokenizer, has_tokenizer

log = logging.getLogger(__name__)

_TOKENIZER = ("tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt", "tekken.json")
_TEMPLATES = ("chat_template.*", "additional_chat_templates/*")
_SETTINGS = ("generation_config.json", "preprocessor_config.json", "processor_config.json")
_TOKEN_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id")
_SHAPE_KEYS = ("model_type", "vocab_size", "hidden_size", "num_hidden_layers")


def refresh(model: Skeleton, source: str | os.PathLike[str], out: Path, overwrite: bool) -> None:
    folder, newer = model.checkpoint.folder, locate_without_weights(source)
    check_output(out, newer, overwrite)
    config = _with_token_ids(model.checkpoint.stored_config, read_json(newer / CONFIG), newer)
    _check_vocabulary(model, newer)
    weights = [path.name for pattern in WEIGHT_FILES for path in newer.glob(pattern)]
    fresh = [path for path in find_side_files(newer, weights) if _is(path, *_TOKENIZER, *_TEMPLATES, *_SETTINGS)]
    # A template file that the source no longer has would override the one in its tokenizer's config.
    own = [path for path in find_side_files(folder, [CONFIG, *model.checkpoint.weight_files]) if path not in fresh]
    kept = [path for path in own if not _is(path, *_TOKENIZER, *_TEMPLATES)]
    weight_files = list(map(Path, dict.fromkeys(model.checkpoint.weight_files)))
    check_disk(out, sum((folder / path).stat().st_size for path in [*kept, *weight_files]))
    with staged(out, overwrite) as work:
        copy_side_files(folder, [*kept, *weight_files], work)
        copy_side_files(newer, fresh, work)
        write_json(work / CONFIG, config)
    changed = [p for p in fresh if not (folder / p).is_file() or (folder / p).read_bytes() != (newer / p).read_bytes()]
    log.warning("Renewed: %s.", ", ".join(map(str, changed)) or "nothing, as the files were the same")


def _is(path: Path, *patterns: str) -> bool:
    return any(fnmatch(path.as_posix(), pattern) for pattern in patterns)


def _with_token_ids(config: dict[str, Any], newer: dict[str, Any], source: Path) -> dict[str, Any]:
    for key in _SHAPE_KEYS:
        if key in config and key in newer and config[key] != newer[key]:
            raise InputError(f"{source} is another model: its {key} is {newer[key]}, not {config[key]}.")
    changes = {key: newer[key] for key in _TOKEN_KEYS if key in newer}
    if config.get("text_config") and newer.get("text_config"):
        changes["text_config"] = _with_token_ids(config["text_config"], newer["text_config"], source)
    return config | changes


def _check_vocabulary(model: Skeleton, newer: Path) -> None:
    """Special tokens are often renamed. A word that moves to another row of the embedding would be misread."""
    theirs = Tokenizer(model, newer).backend
    if not has_tokenizer(model.checkpoint.folder):
        return
    ours, added = Tokenizer(model).backend.get_vocab(), theirs.get_added_vocab()
    for token, index in theirs.get_vocab().items():
        is_new = token not in ours
        if (is_new and index >= model.config.vocab_size) or (token not in added and ours.get(token) != index):
            raise InputError(f"{newer} has another vocabulary: these weights do not know {token!r} as token {index}.")
