"""What a loaded model's checkpoint needs beside its weights: the configs, the tokenizer, and the licence."""

import copy
import logging
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase, ProcessorMixin
from transformers.dynamic_module_utils import custom_object_save

from snugfit.checkpoint import sidefiles
from snugfit.checkpoint.copying import copy_files
from snugfit.checkpoint.jsonfile import read_json
from snugfit.checkpoint.legal import legal_files
from snugfit.checkpoint.links import check_inside
from snugfit.checkpoint.locate import locate_without_weights
from snugfit.checkpoint.reader import CONFIG
from snugfit.checkpoint.record import CARD, REPORT_PAGE, SOURCE_CARD
from snugfit.checkpoint.sidefiles import files_named
from snugfit.utils.errors import InputError

log = logging.getLogger(__name__)

_PASS_TOKENIZER = "Pass tokenizer=, or processor= for a model that takes images."


def check_kinds(tokenizer: Any, processor: Any) -> None:
    # Trainers hold either as `processing_class`, so either is taken under both names.
    for keyword, given in (("tokenizer", tokenizer), ("processor", processor)):
        if given is not None and not isinstance(given, PreTrainedTokenizerBase | ProcessorMixin):
            raise InputError(f"{keyword} is a {type(given).__name__}. Give one that transformers has loaded.")


def original_folder(model: Any, has_tokenizer: bool) -> Path | None:
    """The folder that the model was loaded from, without its weights if it is on the hub."""
    problem = "It was not loaded from a folder or the hub."
    if model.name_or_path:
        try:
            return locate_without_weights(model.name_or_path)
        except InputError as error:
            problem = str(error)
    if not has_tokenizer:
        raise InputError(f"The model's tokenizer was not found. {problem}\n{_PASS_TOKENIZER}")
    if model.name_or_path:
        log.warning("The model's licence and card are not copied. %s", problem)
    return None


def write_small_files(model: Any, tokenizer: Any, processor: Any, original: Path | None, folder: Path) -> None:
    """What the caller has in memory takes the place of the original's files."""
    given = _joined(tokenizer, processor)
    if original:
        if given is None:
            _require_tokenizer_fits(model, original)
        _copy_original_files(original, folder, replaced=_files_written_by(given))
    if given is not None:
        given.save_pretrained(folder)

    config = copy.deepcopy(model.config)
    config.dtype = model.dtype
    config.architectures = [type(model).__name__]
    if model.is_remote_code():
        custom_object_save(model, folder, config=config)
    config.to_json_file(folder / CONFIG)
    if getattr(model, "generation_config", None):  # its `save_pretrained` refuses settings that `generate` takes
        model.generation_config.to_json_file(folder / "generation_config.json")


def _copy_original_files(original: Path, folder: Path, replaced: list[str]) -> None:
    has_own_card = not (original / REPORT_PAGE).exists()  # snugfit's card is about other weights
    cards = files_named(original, CARD if has_own_card else SOURCE_CARD)
    loading = [path for path in sidefiles.loading_files(original) if not sidefiles.is_named(path, replaced)]
    files = [*loading, *legal_files(original), *cards]
    check_inside(original, files)
    copy_files(original, files, folder)


def _require_tokenizer_fits(model: Any, original: Path) -> None:
    if not files_named(original, *sidefiles.TOKENIZER):
        raise InputError(f"{model.name_or_path} has no tokenizer. {_PASS_TOKENIZER}")
    if not (original / CONFIG).is_file():
        return
    config = read_json(original / CONFIG)
    stored_size = (config.get("text_config") or config).get("vocab_size")
    size = model.config.get_text_config().vocab_size
    if stored_size and size != stored_size:
        raise InputError(
            f"The model has {size:,} tokens, and {model.name_or_path} has {stored_size:,}, "
            f"so the tokenizer there may not be the model's. {_PASS_TOKENIZER}"
        )


def _joined(tokenizer: Any, processor: Any) -> Any:
    """A copy of whichever is given, or of the processor with the tokenizer in it."""
    given = copy.deepcopy(tokenizer if processor is None else processor)
    if tokenizer is not None and isinstance(processor, ProcessorMixin):
        given.tokenizer = copy.deepcopy(tokenizer)
    # A tokenizer remembers the padding and truncation of its last call, and would save them.
    backend = getattr(getattr(given, "tokenizer", given), "backend_tokenizer", None)
    if backend is not None:
        backend.no_padding()
        backend.no_truncation()
    return given


def _files_written_by(given: Any) -> list[str]:
    if given is None:
        return []
    patterns = list(sidefiles.TOKENIZER)
    if given.chat_template:
        patterns += sidefiles.TEMPLATES
    if isinstance(given, ProcessorMixin):
        patterns += sidefiles.SETTINGS
    return patterns
