"""Reads calibration and evaluation data as a stream of texts and chats."""

from snugfit.data.chats import Message
from snugfit.data.records import read_records
from snugfit.data.shapes import Record

__all__ = ["Message", "Record", "read_records"]
