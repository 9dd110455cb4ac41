"""Loads transformers' tokenizer from a folder, or raises an error that names the file at fault."""

import shutil
import tempfile
import weakref
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, TokenizersBackend

from snugfit.checkpoint.jsonfile import read_json
from snugfit.checkpoint.reader import CONFIG
from snugfit.checkpoint.sidefiles import FROM_GGUF, TEMPLATES, TOKENIZER, files_named
from snugfit.checkpoint.textfiles import mirror, needs_recoding, read_unicode
from snugfit.utils.errors import InputError


def load_tokenizer(folder: Path, config: Any, trust_remote_code: bool) -> Any:
    files = [path for path in files_named(folder, *TOKENIZER, *TEMPLATES) if (folder / path).is_file()]
    try:
        backend = _load_as_utf8(folder, files, config=config, trust_remote_code=trust_remote_code)
    except InputError:
        raise
    except Exception as error:  # the tokenizers library raises bare Exceptions, and none names a file
        for path in files:
            _check_readable(folder / path)
        names = ", ".join(map(str, files))
        raise InputError(f"The tokenizer in {folder} cannot be read from {names}: {error}") from error
    if not isinstance(backend.model_max_length, int | float):
        raise InputError(f"{folder / 'tokenizer_config.json'}: model_max_length must be a number, without quotes.")
    if isinstance(backend.chat_template, str):  # a byte order mark pasted in with it would start every prompt
        backend.chat_template = backend.chat_template.removeprefix("\ufeff")
    if backend.chat_template is None and (folder / "chat_template.json").is_file():
        backend.chat_template = read_json(folder / "chat_template.json").get("chat_template")
    if backend.chat_template == "" and (folder / "chat_template.jinja").is_file():
        raise InputError(f"{folder / 'chat_template.jinja'} is empty. Download it again, or remove it.")
    return backend


def _load_as_utf8(folder: Path, files: list[Path], **options: Any) -> Any:
    """transformers reads only plain UTF-8. If a file is in another encoding, a recoded copy of the folder is loaded."""
    recoded = [path for path in [*files, *files_named(folder, CONFIG)] if needs_recoding(folder / path)]
    config_file = folder / "tokenizer_config.json"
    if config_file.is_file() and read_json(config_file).get(FROM_GGUF):  # AutoTokenizer would apply its own rules
        return TokenizersBackend.from_pretrained(folder)
    if not recoded:
        return AutoTokenizer.from_pretrained(folder, **options)
    copy = Path(tempfile.mkdtemp(prefix="snugfit-tokenizer-"))
    try:
        mirror(folder, recoded, copy)
        backend = AutoTokenizer.from_pretrained(copy, **options)
    except BaseException:
        shutil.rmtree(copy)
        raise
    # The copy lives as long as the tokenizer, which reads its vocabulary file again when it is saved.
    weakref.finalize(backend, shutil.rmtree, copy, ignore_errors=True)
    backend.name_or_path = str(folder)
    return backend


def _check_readable(path: Path) -> None:
    if path.suffix == ".json":
        read_json(path)
    elif path.suffix in (".jinja", ".txt"):
        read_unicode(path)
