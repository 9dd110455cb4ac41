"""Reads calibration and evaluation data as a stream of texts and chats."""

from snugfit.data.chats import Message, Record
from snugfit.data.records import read_records

__all__ = ["Message", "Record", "read_records"]
