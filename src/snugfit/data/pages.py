"""The sizes of a Parquet column's pages. pyarrow unpacks each page whole, and does not tell how large it is."""

from collections.abc import Iterator
from typing import Any, BinaryIO

# Types of Thrift's compact protocol, and fields of Parquet's PageHeader.
_TRUE, _FALSE, _I32, _I64, _BINARY, _STRUCT = 1, 2, 5, 6, 8, 12
_PAGE_TYPE, _UNPACKED_BYTES, _STORED_BYTES = 1, 2, 3
_DICTIONARY_PAGE = 2


def largest_pages(file: BinaryIO, chunk: Any) -> tuple[int, int]:
    """The unpacked bytes of a column chunk's dictionary, and of its largest page of data."""
    dictionary = 0
    data = 0
    for header in _headers(file, chunk):
        if header[_PAGE_TYPE] == _DICTIONARY_PAGE:
            dictionary = header[_UNPACKED_BYTES]
        else:
            data = max(data, header[_UNPACKED_BYTES])
    return dictionary, data


def _headers(file: BinaryIO, chunk: Any) -> Iterator[dict[int, int]]:
    start = min(chunk.dictionary_page_offset or chunk.data_page_offset, chunk.data_page_offset)
    file.seek(start)
    while file.tell() < start + chunk.total_compressed_size:
        header = _read_integers(file)
        if not header.keys() >= {_PAGE_TYPE, _UNPACKED_BYTES, _STORED_BYTES}:
            raise ValueError("a page's header is incomplete")
        yield header
        file.seek(header[_STORED_BYTES], 1)


def _read_integers(file: BinaryIO) -> dict[int, int]:
    """A struct's integer fields by their numbers. None that is needed is negative."""
    integers = {}
    number = 0
    while head := _read_byte(file):
        step, kind = divmod(head, 16)
        number = number + step if step else _read_varint(file) >> 1
        if kind in (_I32, _I64):
            integers[number] = _read_varint(file) >> 1
        elif kind == _BINARY:
            file.seek(_read_varint(file), 1)
        elif kind == _STRUCT:
            _read_integers(file)
        elif kind not in (_TRUE, _FALSE):
            raise ValueError("a page's header is damaged")
    return integers


def _read_varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 63, 7):
        more, bits = divmod(_read_byte(file), 128)
        value |= bits << shift
        if not more:
            return value
    raise ValueError("a page's header is damaged")


def _read_byte(file: BinaryIO) -> int:
    byte = file.read(1)
    if not byte:
        raise ValueError("the file ends within a page's header")
    return byte[0]
