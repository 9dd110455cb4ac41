"""Smoothing scales the inputs of a model's layers, so that an adapter of the original no longer fits it."""

from pathlib import Path
from typing import TYPE_CHECKING

from snugfit.checkpoint.adapters.adapter import Adapter, note_once
from snugfit.checkpoint.sidefiles import SMOOTHED
from snugfit.utils.errors import InputError

if TYPE_CHECKING:
    from snugfit.architectures.meta_model import MetaModel


def check_not_smoothed(adapter: Adapter, base: "MetaModel") -> None:
    """Only snugfit marks a model as smoothed. Of others, the format tells whether that is likely."""
    folder = base.checkpoint.folder
    if base.checkpoint.is_described or _was_trained_on(adapter, folder):
        return
    if base.checkpoint.config.get(SMOOTHED):
        raise InputError(
            f"{folder} was smoothed, so an adapter of another model, such as {adapter.folder}, would give wrong "
            "answers over it. Compress the adapter itself, or the base with --smoothing 0."
        )
    has_int8_inputs = any(
        entry.scheme and entry.scheme.kind == "int" and entry.scheme.activations for entry in base.catalog.quantized
    )
    if base.catalog.method == "awq" or has_int8_inputs:
        note_once(
            f"If {folder} was made with AWQ or SmoothQuant, its layers' inputs are rescaled, and {adapter.folder} "
            "fits it only if it was trained on it. Compare with `snugfit eval`, or compress the adapter itself."
        )


def _was_trained_on(adapter: Adapter, folder: Path) -> bool:
    try:
        stated = adapter.stated_base()
    except InputError:
        return adapter.folder == folder
    is_its_snapshot = f"models--{stated.replace('/', '--')}" in folder.parts
    return is_its_snapshot or folder.resolve() in (Path(stated).resolve(), adapter.folder.resolve())
