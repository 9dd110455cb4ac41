"""llm-compressor's YAML: stages, which hold groups, which hold modifiers. All stages run as one pass."""

import logging
import re
import unicodedata
from collections.abc import Iterator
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
        """Refuses a repeated key, of which PyYAML would silently keep the last."""
        names = set()
        for key, _ in node.value:
            name = str(key.value).lower()
            if name in names:
                raise yaml.MarkedYAMLError(problem=f"{name} is given twice", problem_mark=key.start_mark)
            names.add(name)
        return {str(key): value for key, value in super().construct_mapping(node, deep).items()}

    def construct_number(self, node: Any) -> object:
        """Keeps 2:4 as text, which YAML 1.1 would read as a number in base 60."""
        return node.value if ":" in node.value else self.construct_yaml_int(node)

    def construct_enum(self, _: str, node: Any) -> object:
        """llm-compressor saves an enum as a call with one argument. This takes the argument, and calls nothing."""
        arguments = self.construct_sequence(node)
        return arguments[0] if arguments else None


_Loader.add_multi_constructor("tag:yaml.org,2002:python/object/apply:compressed_tensors.", _Loader.construct_enum)
_Loader.add_constructor("tag:yaml.org,2002:python/tuple", _Loader.construct_sequence)  # type: ignore[type-var]
_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_number)


def read_recipe(path: Path) -> Recipe:
    document = _read_yaml(path)
    recipe = Recipe(path.name).with_method(uses_gptq=False)
    has_modifier = False
    for where, modifier in _modifiers(document, str(path)):
        has_modifier = True
        try:
            recipe = modifier.added_to(recipe)
        except InputError as error:
            raise InputError(f"{where}: {error}") from None
        unneeded = modifier.unneeded_keys()
        if unneeded:
            log.warning("%s: snugfit has no need of %s.", where, ", ".join(unneeded))
    if not has_modifier:
        raise InputError(f"{path} holds no modifier. A recipe is NAME_stage, then NAME_modifiers, then modifiers.")
    return recipe


def _read_yaml(path: Path) -> Any:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is larger than {MAX_BYTES >> 20} MiB, the limit for a recipe.")
        return yaml.load(_normalized(recipe_text(path)), _Loader)
    except OSError as error:
        raise InputError(f"--recipe {path}: {error.strerror}.") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path} is not valid YAML: {_describe_yaml_error(error)}") from None


def _normalized(text: str) -> str:
    """Text from a web page or a chat may come with a code fence, no-break spaces or full-width letters."""
    return _CODE_FENCE.sub("", unicodedata.normalize("NFKC", text))


def _describe_yaml_error(error: Exception) -> str:
    if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark and "character '\\t'" in str(error.problem):
        return f"line {error.problem_mark.line + 1} has a tab. Indent it with spaces."
    return str(error)


def _modifiers(document: Any, path: str) -> Iterator[tuple[str, Modifier]]:
    """Yields each modifier, after the words that locate it in a message."""
    for stage, groups in _items(document, path):
        if stage.lower() == "version":
            continue
        for key, value in _items(groups, f"{path}: {stage}"):
            if key.lower() == "run_type":
                if str(value or "oneshot").lower() != "oneshot":
                    raise InputError(f"{path}: {stage} has run_type '{value!s:.40}'. snugfit runs only oneshot.")
            elif key.lower().endswith("modifiers"):
                for name, arguments in _items(value, f"{path}: {key}"):
                    yield f"{path}: {name}", _parse_modifier(name, arguments, path)
            else:
                raise InputError(f"{path}: {stage} has the unknown key {key}. A stage holds groups named *_modifiers.")


def _parse_modifier(name: str, arguments: Any, path: str) -> Modifier:
    classes = {known_name.lower(): modifier_class for known_name, modifier_class in MODIFIERS.items()}
    if name.lower() not in classes:
        raise InputError(f"{path}: the modifier {name} is not known. These are: {', '.join(MODIFIERS)}.")
    if isinstance(arguments, dict):  # `targets:` with no value means the default. It would silently select nothing.
        arguments = {key: value for key, value in arguments.items() if value is not None or key.lower() != "targets"}
    try:
        return classes[name.lower()].model_validate(arguments or {})
    except ValidationError as error:
        first_error = error.errors(include_input=False)[0]
        location = ".".join(map(str, [name, *first_error["loc"]]))
        if first_error["type"] == "extra_forbidden":
            raise InputError(f"{path}: {location} is an unknown key.") from None
        raise InputError(f"{path}: {location} is wrong. {first_error['msg']}.") from None


def _items(value: Any, where: str) -> list[tuple[str, Any]]:
    if value is None:
        return []
    if not isinstance(value, dict):
        raise InputError(f"{where} must hold keys with values, indented below it, and holds a {type(value).__name__}.")
    return list(value.items())
