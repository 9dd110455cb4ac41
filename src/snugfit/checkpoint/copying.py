"""Chooses the source's files that are copied to the output. It may be published, so all others stay behind."""

import glob
import logging
import os
import shutil
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from snugfit.checkpoint import sidefiles
from snugfit.checkpoint.legal import has_default_name, legal_files
from snugfit.checkpoint.links import check_inside
from snugfit.checkpoint.locate import is_hub_name, open_repository
from snugfit.checkpoint.reader import CONFIG, Checkpoint, leaves_folder
from snugfit.checkpoint.record import CARD, RECORD, REPORT_PAGE, SOURCE_CARD
from snugfit.checkpoint.textfiles import needs_recoding, write_recoded
from snugfit.utils.errors import InputError

log = logging.getLogger(__name__)

NEWER_SOURCE_CARD = f"NEWER_{SOURCE_CARD}"
# These hold or describe the source's weights. They would be wrong beside new weights, and an engine may trust them.
_ABOUT_WEIGHTS = (
    *sidefiles.WEIGHTS,
    *sidefiles.CONSOLIDATED,
    *sidefiles.QUANTIZATION_CONFIGS,
    *sidefiles.ADAPTER,
    *sidefiles.INDEXES,
    "tf_model*.h5*",
    "flax_model*.msgpack*",
    "recipe.yaml",
    "recipe.yml",
    "quant_log.csv",
    "checklist.chk",
    "checksums*",
    "md5sum*",
    "sha[0-9]*sum*",
    "*.md5",
    "*.sha256",
)
# These may be another copy of the weights, or something that the model needs, so only their exact name copies them.
_MAY_BE_WEIGHTS = (
    "*.safetensors",
    "*model*.bin",
    "*.pt",
    "*.pth",
    "*.ckpt",
    "*.distcp",
    "*.gguf",
    "*.onnx",
    "*.onnx?data",
    RECORD,
)
_READ_AS_UTF8 = (*sidefiles.TOKENIZER, *sidefiles.TEMPLATES, *sidefiles.SETTINGS)  # by transformers
_MAX_LISTED = 20


@dataclass(frozen=True)
class SideFiles:
    """The source's files other than its weights, by why they are copied. Paths are relative to `folder`."""

    folder: Path
    loading: list[Path]  # the tokenizer, chat template and whatever else the model needs to load
    notices: list[Path]  # licences, and the model card, which names one
    requested: list[Path]  # by --copy
    rewritten: list[Path]  # written anew and not copied: the weights, the config and snugfit's documents

    @classmethod
    def of(cls, source: Checkpoint, patterns: Sequence[str] = (), *, for_gguf: bool = False) -> "SideFiles":
        folder = source.folder
        rewritten = [Path(name) for name in (CONFIG, RECORD, REPORT_PAGE, *source.weight_files)]
        if (folder / REPORT_PAGE).exists():
            rewritten.append(Path(CARD))
        if source.vision_encoder_folder and source.vision_encoder_folder.is_relative_to(folder):
            rewritten.append(source.vision_encoder_folder.relative_to(folder))
        loading = [] if for_gguf else sidefiles.loading_files(folder)
        notices = [path for path in [*legal_files(folder), *_cards(folder)] if path not in rewritten]
        matched = {path for pattern in patterns for path in _requested(folder, pattern, rewritten)}
        requested = sorted(matched - {*loading, *notices})
        side_files = cls(folder, loading=loading, notices=notices, requested=requested, rewritten=rewritten)
        check_inside(folder, side_files.paths)
        return side_files

    @property
    def paths(self) -> list[Path]:
        return [*self.loading, *self.notices, *self.requested]

    def note_left_out(self, also_copied: Iterable[Path] = ()) -> None:
        """Logs the files that are not copied, and those that are copied only because they look like licences."""
        handled = {*self.paths, *self.rewritten, *also_copied}
        left_out = names_outside(self.folder, handled)
        if left_out:
            log.warning("Leaving out what the model does not need: %s. --copy PATTERN adds files.", listed(left_out))
        cards = _cards(self.folder)
        unusual = [path for path in self.notices if path not in cards and not has_default_name(path)]
        if unusual:
            log.warning("Copying as licences or notices, by their names: %s.", listed(unusual))


def fetch_requested(model: str | os.PathLike[str], patterns: Sequence[str]) -> None:
    """Downloads the files of a hub model that `--copy` asks for. It may download a few more than are copied."""
    if not patterns or not is_hub_name(model):
        return
    repository = open_repository(model)
    loose_patterns = []
    for pattern in patterns:
        loose = Path(pattern).as_posix().replace("**/", "*")
        loose_patterns += [loose, f"{loose}/*"]  # it may name a folder
    exact_names = set(map(Path, patterns))
    wanted = []
    for file in repository.files:
        path = Path(file)
        if not sidefiles.is_named(path, loose_patterns) or _is_about_weights(path, rewritten=[]):
            continue
        if path in exact_names or not _name_matches(path, _MAY_BE_WEIGHTS):
            wanted.append(file)
    repository.fetch(wanted)


def copy_files(folder: Path, files: Iterable[Path], target: Path) -> None:
    for path in files:
        (target / path).parent.mkdir(parents=True, exist_ok=True)
        if sidefiles.is_named(path, _READ_AS_UTF8) and needs_recoding(folder / path):
            write_recoded(folder / path, target / path)
        else:
            shutil.copyfile(folder / path, target / path)


def names_outside(folder: Path, paths: Collection[Path]) -> list[str]:
    """Lists what the folder holds apart from `paths`. A subfolder with none of them is one name, and is not read."""
    parents = {parent for path in paths for parent in path.parents}

    def names_in(directory: Path) -> Iterator[str]:
        for entry in sorted((folder / directory).iterdir()):
            path = entry.relative_to(folder)
            if path in parents and entry.is_dir():
                yield from names_in(path)
            elif path not in paths:
                yield f"{path}/" if os.path.isdir(entry) else str(path)  # noqa: PTH112, as a link may be unreadable

    return list(names_in(Path()))


def listed(names: Sequence[object]) -> str:
    shown = ", ".join(map(str, names[:_MAX_LISTED]))
    return f"{shown} and {len(names) - _MAX_LISTED:,} more" if len(names) > _MAX_LISTED else shown


def _cards(folder: Path) -> list[Path]:
    names = [name.lower() for name in (CARD, SOURCE_CARD, NEWER_SOURCE_CARD)]
    return sorted(Path(path.name) for path in folder.iterdir() if path.name.lower() in names and not path.is_dir())


def _requested(folder: Path, pattern: str, rewritten: list[Path]) -> list[Path]:
    """The files that a `--copy` pattern selects. As in a shell, `*` skips hidden files. A folder means its files."""
    if not pattern or leaves_folder(pattern):
        raise InputError(f"--copy {pattern}: give a name or pattern inside the model's folder, such as 'evals/*.json'.")
    names = glob.glob(pattern, root_dir=folder, recursive=True)  # noqa: PTH207, as pathlib's matches hidden files
    if (folder / pattern).exists():  # its name may have brackets
        names.append(pattern)
    matched = {path for name in names for path in _files_under(folder, Path(name))}
    if not matched:
        raise InputError(f"--copy {pattern} matches no file in {folder}.")
    allowed = [path for path in matched if not _is_about_weights(path, rewritten)]
    if not allowed:
        raise InputError(f"--copy {pattern}: {min(matched)} holds or describes the source's weights and is not copied.")
    certain = [path for path in allowed if path == Path(pattern) or not _may_be_about_weights(folder / path)]
    if not certain:
        raise InputError(f"--copy {pattern}: {min(allowed)} may hold or describe weights. Name it exactly to copy it.")
    return certain


def _files_under(folder: Path, path: Path) -> Iterator[Path]:
    if not (folder / path).is_dir() or (folder / path).is_symlink():
        yield path
        return
    for entry in (folder / path).iterdir():
        if not entry.name.startswith("."):
            yield from _files_under(folder, path / entry.name)


def _is_about_weights(path: Path, rewritten: list[Path]) -> bool:
    return any(map(path.is_relative_to, rewritten)) or _name_matches(path, _ABOUT_WEIGHTS)


def _may_be_about_weights(file: Path) -> bool:
    if file.name == CONFIG and file.is_file():
        return b'"quantization_config"' in file.read_bytes()
    return _name_matches(file, _MAY_BE_WEIGHTS)


def _name_matches(path: Path, patterns: Iterable[str]) -> bool:
    """Whether the file's name matches a pattern, whatever its folder and letter case."""
    return sidefiles.is_named(Path(path.name.lower()), patterns)
