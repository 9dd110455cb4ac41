"""`convert --refresh-from`: the same weights, with a source's newer tokenizer, template and generation config."""

import logging
import os
from pathlib import Path
from typing import Any

from snugfit.architectures.meta_model import MetaModel
from snugfit.checkpoint import sidefiles
from snugfit.checkpoint.copying import SideFiles, copy_files
from snugfit.checkpoint.jsonfile import read_json, write_json
from snugfit.checkpoint.links import check_inside
from snugfit.checkpoint.localpaths import remove_local_paths
from snugfit.checkpoint.locate import locate_without_weights
from snugfit.checkpoint.modelcode import code_files
from snugfit.checkpoint.output import check_disk, check_output, staged
from snugfit.checkpoint.ownership import file_digests
from snugfit.checkpoint.reader import CONFIG, Checkpoint
from snugfit.checkpoint.record import CARD, RECORD, REPORT_PAGE, read_record, recorded_failure
from snugfit.checkpoint.sidefiles import SETTINGS, TEMPLATES, TOKENIZER, files_named, is_named
from snugfit.model.tokenizer import Tokenizer, has_tokenizer
from snugfit.utils.errors import InputError

log = logging.getLogger(__name__)

_TOKEN_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id")
_SHAPE_KEYS = ("model_type", "vocab_size", "hidden_size", "num_hidden_layers")


def refresh(
    model: MetaModel, side_files: SideFiles, source: str | os.PathLike[str], out: Path, overwrite: bool
) -> None:
    folder = model.checkpoint.folder
    newer = locate_without_weights(source)
    check_output(out, newer, overwrite)
    config = _with_token_ids(model.checkpoint.stored_config, read_json(newer / CONFIG), newer)
    _check_vocabulary(model, newer)
    fresh = files_named(newer, *TOKENIZER, *TEMPLATES, *SETTINGS)
    fresh += code_files(newer, files_named(newer, "tokenizer_config.json", *SETTINGS))
    check_inside(newer, fresh)
    # A template file that the source no longer has would override the one in its tokenizer's config.
    kept = {path for path in side_files.paths if not is_named(path, (*TOKENIZER, *TEMPLATES))}
    kept |= _weights_and_their_descriptions(model.checkpoint)
    side_files.note_left_out(kept)
    check_disk(out, sum((folder / path).stat().st_size for path in kept))
    with staged(out, overwrite, has_failed=bool(recorded_failure(folder))) as staging_dir:
        copy_files(folder, kept, staging_dir)
        copy_files(newer, fresh, staging_dir)
        write_json(staging_dir / CONFIG, config)
        remove_local_paths(staging_dir)
        record = read_record(folder)
        if record:
            write_json(staging_dir / RECORD, record | {"files": file_digests(staging_dir)})
    changed = [str(path) for path in fresh if not _has_same_bytes(folder / path, newer / path)]
    log.warning("Renewed: %s.", ", ".join(changed) or "nothing, as the files were the same")


def _has_same_bytes(old: Path, new: Path) -> bool:
    return old.is_file() and old.read_bytes() == new.read_bytes()


def _weights_and_their_descriptions(checkpoint: Checkpoint) -> set[Path]:
    """The weights do not change, so what describes them is still true."""
    folder = checkpoint.folder
    others = files_named(folder, CARD, REPORT_PAGE, *sidefiles.QUANTIZATION_CONFIGS)
    vision_encoder = checkpoint.vision_encoder_folder
    if vision_encoder and vision_encoder.is_relative_to(folder):
        in_vision_encoder = files_named(vision_encoder, CONFIG, *SETTINGS, *sidefiles.INDEXES)
        others += [(vision_encoder / path).relative_to(folder) for path in in_vision_encoder]
    check_inside(folder, others)
    weights = set(map(Path, checkpoint.weight_files))
    for path in {tensor.path for tensor in checkpoint.tensors.values()}:
        if path.is_relative_to(folder):
            weights.add(path.relative_to(folder))
    return weights.union(others)


def _with_token_ids(config: dict[str, Any], newer: dict[str, Any], source: Path) -> dict[str, Any]:
    """The config with the special token ids of `newer`, which must describe the same model."""
    for key in _SHAPE_KEYS:
        if key in config and key in newer and config[key] != newer[key]:
            raise InputError(f"{source} is another model: its {key} is {newer[key]}, not {config[key]}.")
    changes = {key: newer[key] for key in _TOKEN_KEYS if key in newer}
    if config.get("text_config") and newer.get("text_config"):
        changes["text_config"] = _with_token_ids(config["text_config"], newer["text_config"], source)
    return config | changes


def _check_vocabulary(model: MetaModel, newer: Path) -> None:
    """Refuses a tokenizer whose ids the weights would misread. Added tokens are often renamed, so they may differ."""
    new_tokenizer = Tokenizer(model, newer).backend
    if not has_tokenizer(model.checkpoint.folder):
        return
    old_vocab = Tokenizer(model).backend.get_vocab()
    added_tokens = new_tokenizer.get_added_vocab()
    for token, index in new_tokenizer.get_vocab().items():
        has_no_row = token not in old_vocab and index >= model.config.vocab_size
        has_moved = token not in added_tokens and old_vocab.get(token) != index
        if has_no_row or has_moved:
            raise InputError(f"{newer} has another vocabulary: these weights do not know {token!r} as token {index}.")
