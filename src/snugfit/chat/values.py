"""Gives an argument the type that its tool's schema says. Many formats write the number 3 and the string "3" alike."""

import ast
import json
import warnings
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from snugfit.chat.probes import Tools
from snugfit.chat.scanner import Write

Types = frozenset[str]  # JSON Schema's names. Empty if the schema does not say.

STRING: Types = frozenset({"string"})
_TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "number",
    float: "number",
    list: "array",
    tuple: "array",
    dict: "object",
    type(None): "null",
}
_MAX_PYTHON_CHARS = 2**16  # its parser takes kilobytes for each value
_CONSTANTS = {"true": True, "false": False, "null": None, "none": None}


def parameters_by_name(tools: Tools) -> dict[str, dict[str, Any]]:
    return {tool["function"]["name"]: tool["function"].get("parameters") or {} for tool in tools}


def argument_types(parameters: dict[str, Any], key: str) -> Types:
    """The types that a tool's schema allows for one argument."""
    all_properties = [schema.get("properties") for schema in _alternatives([parameters], parameters)]
    schemas = [properties.get(key) for properties in all_properties if isinstance(properties, dict)]
    names = [name for schema in _alternatives(schemas, parameters) for name in _declared_types(schema)]
    return frozenset("number" if name == "integer" else name for name in names if isinstance(name, str))


def _alternatives(schemas: list[Any], root: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The schemas, and those that they refer to or are unions of, once each."""
    pending = list(schemas)
    seen = set()
    while pending:
        schema = pending.pop()
        if not isinstance(schema, dict) or id(schema) in seen:
            continue
        seen.add(id(schema))
        yield schema
        if "$ref" in schema:
            pending.append(_resolve(str(schema["$ref"]), root))
        for keyword in ("anyOf", "oneOf", "allOf"):
            if isinstance(schema.get(keyword), list):
                pending += schema[keyword]


def _resolve(reference: str, root: dict[str, Any]) -> Any:
    target: Any = root
    for key in reference.split("/")[1:]:
        target = target.get(key) if isinstance(target, dict) else None
    return target


def _declared_types(schema: dict[str, Any]) -> list[Any]:
    declared = schema.get("type")
    names = list(declared) if isinstance(declared, list) else [declared]
    if isinstance(schema.get("enum"), list):
        names += [_TYPE_NAMES.get(type(value)) for value in schema["enum"]]
    if "const" in schema:
        names.append(_TYPE_NAMES.get(type(schema["const"])))
    if schema.get("nullable"):
        names.append("null")
    return names


def typed_json(text: str, types: Types) -> str:
    """The JSON of a value that was written as bare text. What is of none of the types stays a string."""
    with suppress(ValueError, TypeError, SyntaxError, OverflowError, RecursionError, MemoryError):
        value = _parse(text.strip())
        name = _TYPE_NAMES.get(type(value))
        is_allowed = name in types or not types
        if is_allowed and name != "string":
            return json.dumps(value, ensure_ascii=False, allow_nan=False)
    return as_json(text)


def _parse(text: str) -> Any:
    """Some templates print a value as Python does."""
    if text.lower() in _CONSTANTS:
        return _CONSTANTS[text.lower()]
    if not text.startswith(("[", "{")) or len(text) > _MAX_PYTHON_CHARS:
        return json.loads(text)
    with suppress(ValueError):
        return json.loads(text)
    with warnings.catch_warnings(action="ignore"):  # of unknown escapes
        return ast.literal_eval(text)


def typed_arguments(arguments: Any, parameters: dict[str, Any]) -> str:
    """The JSON of a whole call's arguments, which may be JSON text already."""
    if not isinstance(arguments, dict):
        return arguments if isinstance(arguments, str) else as_json(arguments)
    members = []
    for key, value in arguments.items():
        types = argument_types(parameters, key)
        is_mistyped = isinstance(value, str) and types and "string" not in types
        members.append(f"{as_json(key)}: {typed_json(value, types) if is_mistyped else as_json(value)}")
    return f"{{{', '.join(members)}}}"


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


class ValueWriter:
    """Writes one value's text as JSON: as it comes if it can only be a string, and otherwise at its end."""

    def __init__(self, write: Write, types: Types) -> None:
        self._write = write
        self._types = types
        self._held: list[str] = []
        if types == STRING:
            write('"')

    def add(self, text: str) -> None:
        if self._types == STRING:
            self._write(as_json(text)[1:-1])
        else:
            self._held.append(text)

    def close(self) -> None:
        if self._types == STRING:
            self._write('"')
        else:
            self._write(typed_json("".join(self._held), self._types))
