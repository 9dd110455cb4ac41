"""The sizes of a Parquet column's pages. pyarrow unpacks each page whole, and does not tell how large it is."""

import os
from collections.abc import Iterator
from typing import Any, BinaryIO

# Types of Thrift's compact protocol.
_TRUE = 1
_FALSE = 2
_I32 = 5
_I64 = 6
_BINARY = 8
_STRUCT = 12

# Field numbers in Parquet's PageHeader.
_PAGE_TYPE = 1
_UNPACKED_BYTES = 2
_STORED_BYTES = 3

_DICTIONARY_PAGE = 2  # a value of _PAGE_TYPE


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
        file.seek(header[_STORED_BYTES], os.SEEK_CUR)


def _read_integers(file: BinaryIO) -> dict[int, int]:
    """Reads a struct, and returns its integer fields by their numbers."""
    integers = {}
    number = 0
    while field_header := _read_byte(file):
        delta, kind = divmod(field_header, 16)
        number = number + delta if delta else _read_zigzag(file)
        if kind in (_I32, _I64):
            integers[number] = _read_zigzag(file)
        elif kind == _BINARY:
            file.seek(_read_varint(file), os.SEEK_CUR)
        elif kind == _STRUCT:
            _read_integers(file)
        elif kind not in (_TRUE, _FALSE):
            raise ValueError("a page's header is damaged")
    return integers


def _read_zigzag(file: BinaryIO) -> int:
    """Drops the sign bit, since no field that is needed is negative."""
    return _read_varint(file) >> 1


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
