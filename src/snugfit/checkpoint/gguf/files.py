"""Which of a folder's or a repository's GGUF files are meant: the parts of one model, and its vision encoder."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import PurePosixPath

from snugfit.utils.errors import InputError

DEFAULT_TYPE = "Q4_K_M"  # as in llama.cpp
_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_TYPE = re.compile(r"(?<![a-z0-9])(UD-)?([IT]?Q\d\w*|B?FP?(16|32)|MXFP4\w*|NVFP4)(?![a-z0-9])", re.IGNORECASE)
_NOT_A_MODEL = re.compile(r"mmproj|^(mtp-|dflash-|dspark-|eagle3-|ggml-vocab|\.)", re.IGNORECASE)
_PROJECTOR_TYPES = ("F16", "BF16", "F32", "Q8_0")  # in order of preference


@dataclass(frozen=True)
class GgufFiles:
    parts: tuple[str, ...]
    projector: str | None  # the mmproj file
    unmatched_projectors: tuple[str, ...] = ()  # if none is the model's: those that are no other model's either


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def has_gguf_model(files: Iterable[str]) -> bool:
    return bool(_models(files))


def choose_files(place: str, files: list[str], wanted: str | None) -> GgufFiles:
    """`wanted` is a file's name or a type, such as Q4_K_M. `place` names the folder or repository in messages."""
    models = _models(files)
    if wanted and is_gguf(wanted):
        chosen = _PART.sub("", wanted)
        found = [file for file in files if _PART.sub("", file) == chosen]
        if not found:
            raise InputError(f"{place} has no file {wanted}.")
    else:
        chosen = _model_of_type(place, list(models), wanted)
        found = models[chosen]
    projectors = [file for file in files if is_gguf(file) and "mmproj" in _base_name(file).lower()]
    projector = _projector_for(chosen, list(models), [file for file in projectors if file != wanted])
    families = set(map(_family, models))
    unused = () if projector else tuple(file for file in projectors if _family(file) not in families)
    return GgufFiles(_all_parts(place, found), projector, unused)


def _models(files: Iterable[str]) -> dict[str, list[str]]:
    """The files of each model, by the name that it would have in one part."""
    models = defaultdict(list)
    for file in sorted(files):
        is_importance_matrix = "imatrix" in _base_name(file).lower() and not _type_of(file)
        if is_gguf(file) and not is_importance_matrix and not _NOT_A_MODEL.search(_base_name(file)):
            models[_PART.sub("", file)].append(file)
    return models


def _model_of_type(place: str, models: list[str], wanted: str | None) -> str:
    if not models:
        raise InputError(f"{place} has no GGUF file of a model.")
    if len(models) == 1 and not wanted:
        return models[0]
    type_name = (wanted or DEFAULT_TYPE).upper()
    matching = [model for model in models if _type_of(model) == type_name]
    matching = matching or [model for model in models if _type_of(model) == f"UD-{type_name}"]
    if len(matching) == 1:
        return matching[0]
    if matching:
        raise InputError(f"{place} has {type_name} more than once. Name the file, as in {place}:{matching[0]}.")
    choices = sorted({_type_of(model) or model for model in models})
    raise InputError(f"{place} has no {type_name}. Name one of {', '.join(choices)}, as in {place}:{choices[0]}.")


def _all_parts(place: str, found: list[str]) -> tuple[str, ...]:
    whole = [file for file in found if not _PART.search(file)]
    match = _PART.search(found[0])
    if whole or match is None:
        return (whole[0],)
    count = int(match[2])
    parts = tuple(_PART.sub(f"-{number:05}-of-{count:05}", found[0]) for number in range(1, count + 1))
    missing = [part for part in parts if part not in found]
    if missing or not parts:
        raise InputError(f"{place} lacks {(missing or found)[0]}, one of the model's {count} parts. Download it.")
    return parts


def _projector_for(model: str, models: list[str], projectors: list[str]) -> str | None:
    """One that is named after the model. One that names no model is taken only if the folder has no other model."""
    own = [file for file in projectors if _family(file) == _family(model)]
    if not own and all(_family(other) == _family(model) for other in models):
        own = [file for file in projectors if _family(file).removeprefix("model") in _family(model)]
    for type_name in _PROJECTOR_TYPES:
        for file in own:
            if _type_of(file) == type_name:
                return file
    return min(own, default=None)


def _type_of(file: str) -> str | None:
    types = [match[0] for match in _TYPE.finditer(_base_name(file))]
    return types[-1].upper() if types else None


def _family(file: str) -> str:
    """The letters and digits of a file's name, without its type."""
    name = _TYPE.sub("", _base_name(file)).lower()
    return re.sub(r"mmproj|\.gguf$|[\W_]", "", name)


def _base_name(file: str) -> str:
    return PurePosixPath(file).name
