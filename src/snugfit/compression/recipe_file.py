"""llm-compressor's YAML: stages, which hold groups, which hold modifiers. All stages run as one pass."""

import logging
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from snugfit.compression.documents.origin import recipe_text
from snugfit.compression.modifiers import MODIFIERS, Modifier
from snugfit.compression.recipe import Recipe
from snugfit.utils.errors import InputError

log = logging.getLogger(__name__)

MAX_BYTES = 2**20
_CODE_FENCE = re.compile(r"^```\w*[ \t]*(?=\r|$)", re.MULTILINE)


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:  # PyYAML would keep the last in silence
            if (name := str(key.value).lower()) in seen:
                raise yaml.MarkedYAMLError(problem=f"{name} is given twice", problem_mark=key.start_mark)
            seen.add(name)
        return {str(key): value for key, value in super().construct_mapping(node, deep).items()}

    def construct_number(self, node: Any) -> object:
        """YAML 1.1 reads 2:4 as a number in base 60."""
        return node.value if ":" in node.value else self.construct_yaml_int(node)

    def construct_enum(self, _: str, node: Any) -> object:
        """llm-compressor saves its enums as calls with one argument. Nothing is called here."""
        return next(iter(self.construct_sequence(node)), None)


_Loader.add_multi_constructor("tag:yaml.org,2002:python/object/apply:compressed_tensors.", _Loader.construct_enum)
_Loader.add_constructor("tag:yaml.org,2002:python/tuple", _Loader.construct_sequence)  # type: ignore[type-var]
_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_number)


def read_recipe(path: Path) -> Recipe:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is larger than {MAX_BYTES >> 20} MiB, the limit for a recipe.")
        document = yaml.load(_as_typed(recipe_text(path)), _Loader)
    except OSError as error:
        raise InputError(f"--recipe {path}: {error.strerror}.") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path} is not valid YAML: {_cause(error)}") from None
    recipe, found = Recipe(path.name), False
    recipe = replace(recipe, method=replace(recipe.method, solves=False))
    for where, modifier in _modifiers(document, str(path)):
        try:
            recipe, found = modifier.added_to(recipe), True
        except InputError as error:
            raise InputError(f"{where}: {error}") from None
        if unneeded := modifier.unneeded():
            log.warning("%s: snugfit has no need of %s.", where, ", ".join(unneeded))
    if not found:
        raise InputError(f"{path} holds no modifier. A recipe is NAME_stage, then NAME_modifiers, then modifiers.")
    return recipe


def _as_typed(text: str) -> str:
    """Text from a web page or a chat comes with a code fence, no-break spaces or full-width letters."""
    return _CODE_FENCE.sub("", unicodedata.normalize("NFKC", text))


def _cause(error: Exception) -> str:
    if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark and "character '\\t'" in str(error.problem):
        return f"line {error.problem_mark.line + 1} has a tab. Indent it with spaces."
    return str(error)


def _modifiers(document: Any, path: str) -> Iterator[tuple[str, Modifier]]:
    for stage, groups in _entries(document, path):
        if stage.lower() == "version":
            continue
        for group, modifiers in _entries(groups, f"{path}: {stage}"):
            if group.lower() == "run_type" and str(modifiers or "oneshot").lower() == "oneshot":
                continue
            if group.lower() == "run_type":
                raise InputError(f"{path}: {stage} has run_type '{modifiers!s:.40}'. snugfit runs only oneshot.")
            if not group.lower().endswith("modifiers"):
                raise InputError(
                    f"{path}: {stage} has the unknown key {group}. A stage holds groups named *_modifiers."
                )
            for name, settings in _entries(modifiers, f"{path}: {group}"):
                yield f"{path}: {name}", _modifier(name, settings, path)


def _modifier(name: str, settings: Any, path: str) -> Modifier:
    kinds = {known.lower(): kind for known, kind in MODIFIERS.items()}
    if name.lower() not in kinds:
        raise InputError(f"{path}: the modifier {name} is not known. These are: {', '.join(MODIFIERS)}.")
    if isinstance(settings, dict):  # empty targets would select nothing, in silence
        settings = {key: value for key, value in settings.items() if value is not None or key.lower() != "targets"}
    try:
        return kinds[name.lower()].model_validate(settings or {})
    except ValidationError as error:
        fault = error.errors(include_input=False)[0]
        place = ".".join(map(str, [name, *fault["loc"]]))
        cause = "is an unknown key" if fault["type"] == "extra_forbidden" else f"is wrong. {fault['msg']}"
        raise InputError(f"{path}: {place} {cause}.") from None


def _entries(value: Any, where: str) -> list[tuple[str, Any]]:
    if not isinstance(value, dict | None):
        raise InputError(f"{where} must hold keys with values, indented below it, and holds a {type(value).__name__}.")
    return list((value or {}).items())
