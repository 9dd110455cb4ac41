"""`snugfit.verify`."""

import os

import torch

from snugfit.checkpoint.reader import Checkpoint
from snugfit.checkpoint.record import RECORD, changed_tensors, read_record
from snugfit.data.records import require_data
from snugfit.data.windows import Window
from snugfit.errors import InputError
from snugfit.formats.finite import non_finite_tensors
from snugfit.layouts.names import is_vision
from snugfit.model.devices import choose_device, matmul_precision
from snugfit.model.skeleton import Skeleton
from snugfit.progress import Update, progress_bar
from snugfit.proof.measure import measure
from snugfit.proof.text import built_in_windows, data_windows
from snugfit.proof.verdict import Verdict, judge


@torch.inference_mode()
def verify(
    model: str | os.PathLike[str],
    *,
    against: str | os.PathLike[str] | None = None,
    data: str | os.PathLike[str] | None = None,
    data_column: str | None = None,
    device: str = "auto",
    trust_remote_code: bool = False,
    progress: bool = True,
) -> Verdict:
    """Is this checkpoint sound, and how far is it from the model that it was made from?"""
    require_data(data, data_column)
    compute = choose_device(device)
    skeleton = Skeleton(Checkpoint(model), trust_remote_code)
    source = Skeleton(Checkpoint(against), trust_remote_code) if against else None
    if source:
        _check_same_shape(skeleton, source)
    quantized_tower = any(entry.scheme and is_vision(name) for name, entry in skeleton.entries.items())
    if data:
        windows = data_windows(skeleton, data, column=data_column)
    else:
        windows = built_in_windows(skeleton, picture=quantized_tower)
    with progress_bar("Proving", progress) as update:
        return prove(skeleton, source, windows, compute, update)


def prove(
    model: Skeleton, source: Skeleton | None, windows: list[Window], device: torch.device, update: Update
) -> Verdict:
    problems = _stored_problems(model, compared=source is not None)
    with matmul_precision(device, fast=False):
        measured = measure(model, source, windows, device, update)
    return judge(model, measured, source is not None, problems)


def _stored_problems(model: Skeleton, compared: bool) -> list[str]:
    checkpoint = model.checkpoint
    problems = [f"{name} holds NaN or infinity." for name in non_finite_tensors(checkpoint, model.entries.values())]
    problems += model.catalog.problems
    if record := read_record(checkpoint.folder):
        problems += [
            f"{name} has changed or gone since compress proved it." for name in changed_tensors(checkpoint, record)
        ]
        if not compared and record.get("report", {}).get("passed") is False:
            problems.append(f"The model failed its proof when it was made. {RECORD} says why.")
    return problems


def _check_same_shape(model: Skeleton, source: Skeleton) -> None:
    ours, theirs = (
        {name: parameter.shape for name, parameter in skeleton.model.named_parameters()} for skeleton in (model, source)
    )
    for name in ours | theirs:
        if ours.get(name) != theirs.get(name):
            raise InputError(
                f"{source.checkpoint.folder} is not the source of {model.checkpoint.folder}: "
                f"{name} is {theirs.get(name, 'absent')} in one and {ours.get(name, 'absent')} in the other."
            )
