"""Puts an adapter's side files and its base's into one folder, where all other code looks for a model's files."""

import json
import shutil
from functools import cache
from pathlib import Path
from typing import Any

from snugfit.checkpoint import sidefiles
from snugfit.checkpoint.adapters.adapter import Adapter
from snugfit.checkpoint.adapters.config import ADAPTER_CONFIG
from snugfit.checkpoint.jsonfile import read_json, write_json
from snugfit.checkpoint.legal import legal_files
from snugfit.checkpoint.links import check_inside
from snugfit.checkpoint.sidefiles import SETTINGS, TEMPLATES, TOKENIZER, files_named, is_named
from snugfit.checkpoint.temporary import process_folder

_PREFIX = "snugfit-adapter-with-base-"
_TOKENIZER_CONFIG = "tokenizer_config.json"
_NOT_VOCABULARY = (_TOKENIZER_CONFIG, "special_tokens_map.json", "added_tokens.json")
_OF_BASE = ("config.json", "snugfit.json", "README.md", "SOURCE_README.md", "snugfit-report.html")

_Copies = tuple[tuple[Path, Path], ...]  # each file's relative path, and its source


def assembled_folder(adapter: Adapter, base_folder: Path) -> Path:
    """It lasts as long as the process. It is an adapter itself, of the same base, so a worker can open it."""
    if is_assembled(adapter.folder):
        return adapter.folder
    copies = tuple(_sources(adapter.folder, base_folder).items())
    config = read_json(adapter.config.path) | {"base_model_name_or_path": str(base_folder.absolute())}
    versions = tuple(source.stat().st_mtime_ns for _, source in copies)
    return _assemble(adapter.folder.resolve(), adapter.weights_file, json.dumps(config), copies, versions)


def is_assembled(folder: Path) -> bool:
    return folder.parent.name.startswith(_PREFIX)


def changes_prompts(adapter_folder: Path, base_folder: Path) -> bool:
    """Whether it has another chat template, special tokens or settings. Most save the base's again."""
    base = _prompt_settings(base_folder)
    return any(value != base.get(key) for key, value in _prompt_settings(adapter_folder).items())


@cache
def _assemble(adapter: Path, weights_file: str | None, config: str, copies: _Copies, versions: object) -> Path:
    folder = process_folder(adapter.name, _PREFIX)
    for path, source in copies:
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, folder / path)
    write_json(folder / ADAPTER_CONFIG, json.loads(config))
    if weights_file:
        (folder / weights_file).symlink_to(adapter / weights_file)
    return folder


def _sources(adapter: Path, base: Path) -> dict[Path, Path]:
    """The adapter's files win. Its Python files are not taken."""
    own = files_named(adapter, *TOKENIZER, *TEMPLATES, *SETTINGS)
    inherited = [*sidefiles.loading_files(base), *files_named(base, *_OF_BASE, *sidefiles.QUANTIZATION_CONFIGS)]
    # A file that is left over from the base would override the adapter's of another name.
    if any(is_named(path, TOKENIZER) and not is_named(path, _NOT_VOCABULARY) for path in own):
        inherited = [path for path in inherited if not is_named(path, TOKENIZER)]
    if _chat_template(adapter):
        inherited = [path for path in inherited if not is_named(path, TEMPLATES)]

    base_licences = legal_files(base)
    own_licences = legal_files(adapter)
    check_inside(base, [*inherited, *base_licences])
    check_inside(adapter, [*own, *own_licences])
    sources = {path: base / path for path in [*inherited, *base_licences]}
    sources |= {path: adapter / path for path in own}
    for path in own_licences:  # both licences apply
        is_taken = path in sources and sources[path].read_bytes() != (adapter / path).read_bytes()
        sources[path.with_stem(f"{path.stem}-ADAPTER") if is_taken else path] = adapter / path
    return sources


def _chat_template(folder: Path) -> Any:
    if (folder / "chat_template.jinja").is_file():
        return (folder / "chat_template.jinja").read_text(errors="replace")
    return _json(folder / "chat_template.json").get("chat_template") or _tokenizer_option(folder, "chat_template")


def _prompt_settings(folder: Path) -> dict[str, Any]:
    added_tokens = _json(folder / "tokenizer.json").get("added_tokens")
    settings: dict[str, Any] = {}
    for name in SETTINGS:
        settings[name] = {key: value for key, value in _json(folder / name).items() if key != "transformers_version"}
    settings |= {key: _tokenizer_option(folder, key) for key in ("bos_token", "eos_token", "response_template")}
    settings |= {"chat_template": _chat_template(folder), "added_tokens": added_tokens}
    return {key: value for key, value in settings.items() if value}


def _tokenizer_option(folder: Path, key: str) -> Any:
    return _json(folder / _TOKENIZER_CONFIG).get(key)


def _json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}
