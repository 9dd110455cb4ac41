"""Column handling for Parquet files and Hugging Face data sets, which both use Arrow. Few columns need decoding."""

from typing import Any

from snugfit.data.fields import IMAGES, TOOLS, find_schema, fold, usable_fields

UNREAD = object()  # stands for the value of a column that is not decoded


def columns_to_read(schema: Any, column: str | None) -> list[str]:
    """The columns of a known schema, or else every column that may hold text or images."""
    usable = usable_fields(schema.names, column)
    if find_schema(schema.names, column):
        return usable
    text_columns = {field.name for field in schema if _holds_text(field.type)}
    return [name for name in usable if name in text_columns or fold(name) in IMAGES]


def as_saved(row: dict[str, Any], names: list[str]) -> dict[str, Any]:
    """The row as it was before Arrow stored it, with UNREAD for each column in `names` that was not decoded.

    Arrow gives each tool and tool call every key that any other has, and a chat template would print those nulls.
    """
    saved = dict.fromkeys(names, UNREAD) | row
    for name, value in row.items():
        if fold(name) in TOOLS:
            saved[name] = _without_nulls(value)
        elif isinstance(value, list):
            for message in value:
                if isinstance(message, dict) and message.get("tool_calls"):
                    message["tool_calls"] = _without_nulls(message["tool_calls"])
    return saved


def _holds_text(kind: Any) -> bool:
    from pyarrow import types

    if types.is_dictionary(kind):  # pandas' categories
        return _holds_text(kind.value_type)
    return str(kind) in ("string", "large_string", "string_view")


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    return value
