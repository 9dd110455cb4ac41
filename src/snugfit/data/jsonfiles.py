"""Reads JSON lines, and JSON documents in each `orient` that pandas writes."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from snugfit.data.chats import is_chat, is_message
from snugfit.data.fields import find_schema, fold, refuse_repeats
from snugfit.data.jsonstream import JsonStream
from snugfit.data.literals import parse_json
from snugfit.data.shelf import Shelf, temporary_shelf
from snugfit.data.source import DataFile, Rows
from snugfit.utils.errors import InputError

log = logging.getLogger(__name__)

MAX_COLUMNS = 1000  # an object with more keys has one for each record
_KINDS = {"[": list, "{": dict}


def read_json_lines(file: DataFile) -> Rows:
    advice = "Put one whole record on each line, or name the file .json if it is one JSON document."
    for number, line in enumerate(file.lines(), 1):
        if not line.isspace():
            yield f"line {number}", parse_json(line, f"{file.path}, line {number}", advice)


def read_json(file: DataFile) -> Rows:
    if _is_json_lines(file):
        yield from read_json_lines(file)
        return
    stream = JsonStream(file)
    with temporary_shelf() as shelf:
        for number, value in enumerate(_Document(file, stream, shelf).values(), 1):
            yield f"record {number}", value
    if stream.peek():
        raise stream.error("Extra data")


def _is_json_lines(file: DataFile) -> bool:
    """Whether the first value ends on its first line, and more follows it."""
    stream = JsonStream(file)
    if not stream.peek():
        return True
    first_line = stream.line
    depth = 2 if stream.peek() == "{" else 1  # a member may be a whole column
    for _ in _skip_value(stream, depth):
        if stream.lines_dropped >= first_line:
            return False
    return stream.line == first_line and bool(stream.peek())


def _skip_value(stream: JsonStream, depth: int) -> Iterator[None]:
    """Skips one value, entering containers down to `depth` so that none is loaded whole. Yields after each piece."""
    if depth and stream.peek() in _KINDS:
        for _ in stream.labels():
            yield from _skip_value(stream, depth - 1)
    else:
        stream.value()
        yield None


@dataclass(frozen=True)
class _Member:
    """One key of the outermost object. Its value, or each item of it with its index or key, is kept on the shelf."""

    name: str
    kind: type | None  # list, dict, or None for a scalar
    count: int
    characters: int
    shelf: Shelf
    section: int

    def items(self) -> Iterator[tuple[str, Any]]:
        return self.shelf.section(self.section)

    def values(self) -> Iterator[Any]:
        return (value for _, value in self.items())

    def labels(self) -> list[str]:
        return [label for label, _ in islice(self.items(), MAX_COLUMNS)]

    def is_column(self) -> bool:
        if self.kind is dict:
            return "messages" not in self.labels()  # with that key, it is a field of an OpenAI preference record
        return self.kind is list and self.count > 0 and not is_message(next(self.values()))


@dataclass(frozen=True)
class _Document:
    """Finds the records in one JSON document. An object is spilled to disk, since its orient shows only at its end."""

    file: DataFile
    stream: JsonStream
    shelf: Shelf

    def values(self) -> Iterable[Any]:
        if self.stream.peek() == "[":
            values = (self.stream.value() for _ in self.stream.labels())
            return self._from_list(self._limit_chat_length(values))
        if self.stream.peek() != "{":
            return [self.stream.value()]
        members = (self._read_member(name, section) for section, name in enumerate(self.stream.labels()))
        first = list(islice(members, MAX_COLUMNS + 1))
        if len(first) > MAX_COLUMNS:
            return map(self._load, chain(first, members))
        return self._from_object(first)

    def _read_member(self, name: str, section: int) -> _Member:
        kind = _KINDS.get(self.stream.peek())
        start = self.stream.offset
        labels = self.stream.labels() if kind else [""]
        count = 0
        for label in labels:
            self.shelf.put(section, count, (label, self.stream.value()))
            count += 1
        characters = self.stream.offset - start
        return _Member(name=name, kind=kind, count=count, characters=characters, shelf=self.shelf, section=section)

    def _load(self, member: _Member) -> Any:
        self._check_size([member])
        if member.kind is dict:
            return dict(member.items())
        return list(member.values()) if member.kind else next(member.values())

    def _check_size(self, members: list[_Member]) -> None:
        if sum(member.characters for member in members) > self.file.max_record:
            raise self.file.too_long("one record")

    def _limit_chat_length(self, values: Iterator[Any]) -> Iterator[Any]:
        """A list of messages is one record, so the limit for a record applies to the whole list."""
        first = list(islice(values, 1))
        for value in chain(first, values):
            if is_chat(first) and self.stream.offset > self.file.max_record:
                raise self.file.too_long("one chat")
            yield value

    def _from_list(self, values: Iterator[Any]) -> Iterable[Any]:
        first = list(islice(values, 1))
        if is_chat(first):
            return [[*first, *values]]
        return map(_with_numbered_cells, chain(first, values))

    def _from_object(self, members: list[_Member]) -> Iterable[Any]:
        named = {fold(member.name): member for member in members}
        lists = {name: member for name, member in named.items() if member.kind is list}
        schema = find_schema(named, self.file.column)
        if schema:
            first_field = named[schema[0]]
            if first_field.is_column():  # orient="columns", or a list for each column
                return self._from_columns([member for member in members if member.kind is first_field.kind])
        elif lists.keys() in ({"columns", "data"}, {"columns", "index", "data"}):  # orient="split"
            return self._from_split(self._load(lists["columns"]), lists["data"])
        elif lists.keys() == {"index", "data"} and "name" in named:  # orient="split" of a Series
            return self._from_split([self._load(named["name"])], lists["data"], is_series=True)
        elif len(lists) == 1:
            [only_list] = lists.values()
            return self._from_only_list(only_list, is_alone=len(members) == 1)
        elif members and self._is_keyed_by_row(members):  # orient="index"
            return map(self._load, members)
        elif {member.kind for member in members} in ({list}, {dict}):
            return self._from_columns(members)
        # The object is itself one record.
        self._check_size(members)
        return [{member.name: self._load(member) for member in members}]

    def _from_only_list(self, member: _Member, is_alone: bool) -> Iterable[Any]:
        if not is_alone:
            log.warning("%s: reading the list %r and ignoring the fields beside it.", self.file.path, member.name)
        if is_chat(list(islice(member.values(), 1))):
            return [self._load(member)]
        return self._from_list(member.values())

    def _is_keyed_by_row(self, members: list[_Member]) -> bool:
        is_numbered = all(member.name.isdigit() for member in members)
        if members[0].kind is not dict:
            return is_numbered
        labels = members[0].labels()
        if all(map(str.isdigit, labels)):
            return is_numbered and len(labels) == 1  # one column is likelier than one row
        return is_numbered or bool(find_schema(labels, self.file.column))

    def _from_split(self, columns: list[Any], rows: _Member, is_series: bool = False) -> Iterator[dict[str, Any]]:
        names = [str(name) for name in columns]
        refuse_repeats(names, self.file.column, f"{self.file.path}: ")
        for number, row in enumerate(rows.values(), 1):
            cells = [row] if is_series else row
            if not isinstance(cells, list) or len(cells) != len(names):
                raise InputError(f"{self.file.path}, record {number}: not a list with a cell for each column.")
            yield dict(zip(names, cells, strict=True))

    def _from_columns(self, members: list[_Member]) -> Iterator[dict[str, Any]]:
        schema = find_schema((member.name for member in members), self.file.column)
        needed = [member for member in members if not schema or fold(member.name) in schema]
        columns = [member for member in members if member.count == needed[0].count]
        needed_names = ", ".join(repr(member.name) for member in needed)
        unequal_rows = InputError(
            f"{self.file.path}: {needed_names:.300} do not have the same rows. Choose one with --data-column."
        )
        if any(member.count != needed[0].count for member in needed):
            raise unequal_rows
        column_items = [member.items() for member in columns]
        for cells in zip(*column_items, strict=True):
            if len({label for label, _ in cells}) > 1:
                raise unequal_rows
            yield {member.name: value for member, (_, value) in zip(columns, cells, strict=True)}


def _with_numbered_cells(value: Any) -> Any:
    """A row of orient="values" has no names, so its cells are called 0, 1 and so on."""
    if isinstance(value, list) and value and not isinstance(value[0], dict):
        return {str(index): cell for index, cell in enumerate(value)}
    return value
