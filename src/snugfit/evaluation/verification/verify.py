"""`snugfit.verify`, and the order of its checks."""

import os
from typing import Any

import torch

from snugfit.architectures.described import refuse_before_download
from snugfit.architectures.meta_model import MetaModel
from snugfit.checkpoint.reader import Checkpoint
from snugfit.checkpoint.record import changed_tensors, read_record, recorded_failure
from snugfit.checkpoint.reference import base_model_of, reference
from snugfit.data.records import require_data
from snugfit.data.windows import Window
from snugfit.evaluation.verification.answers import GreedyAnswer, Workspace, compare_answers
from snugfit.evaluation.verification.configs import compare_configs
from snugfit.evaluation.verification.findings import Findings
from snugfit.evaluation.verification.gguf_source import comparable_source, compare_stated_configs
from snugfit.evaluation.verification.limits import next_scheme
from snugfit.evaluation.verification.measure import Measurements, measure
from snugfit.evaluation.verification.text import built_in_windows, data_windows
from snugfit.evaluation.verification.tokenization import compare_tokenizers
from snugfit.evaluation.verification.verdict import (
    Verdict,
    damaged_parts,
    is_toy,
    judge_distance,
    judge_loss,
    judge_run,
    knows_language,
    unmeasured_verdict,
    verdict_of,
    worse_answers,
)
from snugfit.formats.codecs.finite import non_finite_tensors
from snugfit.model.devices import choose_device, matmul_precision
from snugfit.model.tokenizer import has_tokenizer
from snugfit.utils.errors import InputError
from snugfit.utils.progress import ProgressCallback, progress_bar

_MEASURING = 0.8  # the fraction of the progress bar that measuring takes; greedy answers take the rest


@torch.inference_mode()
def verify(
    model: str | os.PathLike[str],
    *,
    against: str | os.PathLike[str] | None = None,
    data: str | os.PathLike[str] | None = None,
    data_column: str | None = None,
    device: str = "auto",
    revision: str | None = None,
    base_model: str | os.PathLike[str] | None = None,
    trust_remote_code: bool = False,
    progress: bool = True,
) -> Verdict:
    """Is this checkpoint sound, and how far is it from the model that it was made from?"""
    model = reference(model, revision, base_model)
    if against:
        against = reference(against, base_model=base_model_of(model))
    require_data(data, data_column)
    compute_device = choose_device(device)
    refuse_before_download(model, must_run=False, trust_remote_code=trust_remote_code)
    meta_model = MetaModel(Checkpoint(model), trust_remote_code)
    source = MetaModel(Checkpoint(against), trust_remote_code) if against else None
    if source:
        source = comparable_source(meta_model, source)
        _check_same_shapes(meta_model, source)
    spec = (source or meta_model).spec  # a changed config that cannot be run still gets a verdict
    quantized_vision_encoder = any(entry.scheme and spec.is_vision(name) for name, entry in meta_model.entries.items())
    # The tokenizers are compared separately. With the source's tokens, the figures speak of the weights alone.
    tokenizing_model = source if source and has_tokenizer(source.checkpoint.folder) else meta_model
    if data:
        windows = data_windows(tokenizing_model, data, column=data_column)
    else:
        windows = built_in_windows(tokenizing_model, image=quantized_vision_encoder)
    with progress_bar("Verifying", progress) as update:
        return verify_loaded(meta_model, source, windows, compute_device, update)


def verify_loaded(
    model: MetaModel,
    source: MetaModel | None,
    windows: list[Window],
    device: torch.device,
    update: ProgressCallback,
    workspace: Workspace | None = None,
) -> Verdict:
    """With no `workspace`, answers are generated in what the machine has free."""
    record = read_record(model.checkpoint.folder) or {}
    findings = _check_files(model, record)
    if source:
        source = comparable_source(model, source)
        _compare_files(model, source, findings)

    try:
        with matmul_precision(device, fast=False):
            measured = measure(model, source, windows, device, _within(update, 0.0, _MEASURING))
    except InputError as error:
        # A changed config may ask for what snugfit cannot run. The verdict should still name the change.
        if not findings.problems:
            raise
        findings.problems.append(f"Nothing was measured: {error}")
        return unmeasured_verdict(findings)
    judge_run(model, measured, findings)

    is_calibrated = _section(record, "settings").get("algorithm") != "rtn"
    is_pruned = bool(measured.pruned or _section(record, "report").get("sparsity"))
    advice = next_scheme(model, is_pruned, is_calibrated)
    answers: list[GreedyAnswer] = []
    if source:
        findings.problems += damaged_parts(model, measured)
        judge_distance(model, measured, advice, findings)
        if not findings.problems and _can_answer(source, measured, findings):
            workspace = workspace or Workspace.of_this_machine()
            answers, worse = compare_answers(model, source, workspace, _within(update, _MEASURING, 1.0), findings)
            if worse:
                findings.problems.append(worse_answers(worse, len(answers), advice))
    else:
        findings.problems += _recorded_problems(model)
        judge_loss(model, measured, findings)
    return verdict_of(measured, compared=source is not None, answers=answers, findings=findings)


def _within(update: ProgressCallback, start: float, end: float) -> ProgressCallback:
    """Maps a stage's progress onto the part of the bar from `start` to `end`."""
    return lambda step, done: update(step, start + (end - start) * done)


def _check_files(model: MetaModel, record: dict[str, Any]) -> Findings:
    checkpoint = model.checkpoint
    not_finite = non_finite_tensors(checkpoint, model.entries.values())
    problems = [f"{name} holds NaN or infinity." for name in not_finite]
    findings = Findings(problems + model.catalog.problems, model.catalog.warnings)
    if record:
        for name in changed_tensors(checkpoint, record):
            findings.problems.append(f"{name} has changed or gone since compress verified it.")
    if model.unknown:
        findings.warnings.append(f"{len(model.unknown)} stored tensors are not used: {', '.join(model.unknown[:5])}.")
    return findings


def _compare_files(model: MetaModel, source: MetaModel, findings: Findings) -> None:
    for name in source.model.state_dict():
        if name in source.entries and name not in model.entries:
            findings.problems.append(f"{name} is missing, and the source has it.")
    if model.checkpoint.is_gguf or source.checkpoint.is_gguf:
        compare_stated_configs(model, source, findings)
    else:
        compare_configs(model, source, findings)
    compare_tokenizers(model, source, findings)
    failure = recorded_failure(source.checkpoint.folder)
    if failure:
        findings.problems.append(f"The source itself failed its verification. {failure[0]}")


def _recorded_problems(model: MetaModel) -> list[str]:
    """What was measured against the source when the model was made."""
    failure = recorded_failure(model.checkpoint.folder)
    if failure:
        return [f"The model failed its verification when it was made. {failure[0]}"]
    return []


def _can_answer(source: MetaModel, measured: Measurements, findings: Findings) -> bool:
    if not knows_language(source, measured.source_loss) or not has_tokenizer(source.checkpoint.folder):
        reason = "the source does not predict the text"
    elif source.spec.refusal:
        reason = f"the engine cannot run the model, since {source.spec.refusal}"
    else:
        return True
    if not is_toy(source):
        findings.warnings.append(f"No greedy answers were compared: {reason}.")
    return False


def _section(record: dict[str, Any], name: str) -> dict[str, Any]:
    section = record.get(name)
    return section if isinstance(section, dict) else {}


def _check_same_shapes(model: MetaModel, source: MetaModel) -> None:
    shapes = _parameter_shapes(model)
    source_shapes = _parameter_shapes(source)
    for name in shapes | source_shapes:
        if shapes.get(name) != source_shapes.get(name):
            raise InputError(
                f"{source.checkpoint.folder} is not the source of {model.checkpoint.folder}: "
                f"{name} is {source_shapes.get(name, 'absent')} in one and {shapes.get(name, 'absent')} in the other."
            )


def _parameter_shapes(meta_model: MetaModel) -> dict[str, torch.Size]:
    return {name: values.shape for name, values in meta_model.model.named_parameters(remove_duplicate=False)}
