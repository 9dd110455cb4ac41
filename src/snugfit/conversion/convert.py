"""`snugfit.convert`."""

import logging
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from snugfit.architectures.meta_model import MetaModel
from snugfit.checkpoint.copying import SideFiles, copy_files, fetch_requested
from snugfit.checkpoint.output import check_disk, check_output, check_room_for_copies, names_a_file, staged
from snugfit.checkpoint.ownership import file_digests
from snugfit.checkpoint.reader import Checkpoint
from snugfit.checkpoint.record import CARD, REPORT_PAGE, SOURCE_CARD, recorded_failure, require_unchanged, write_record
from snugfit.conversion.compatibility.facts import planned_facts
from snugfit.conversion.compatibility.plan import Plan, plan_conversion, plan_for_engine
from snugfit.conversion.compatibility.rules import broken_rules, engine_named
from snugfit.conversion.compatibility.targets import FORMATS, format_named
from snugfit.conversion.destination import Destination
from snugfit.conversion.gguf import gguf_file
from snugfit.conversion.refresh import refresh
from snugfit.conversion.regrid import checked_against_data, converted_weight
from snugfit.formats.codecs import read_weight
from snugfit.formats.codecs.finite import require_finite
from snugfit.model.tokenizer import Tokenizer
from snugfit.model.vision import save_processor
from snugfit.utils.errors import InputError
from snugfit.utils.progress import ProgressCallback, progress_bar
from snugfit.weights import Weight

if TYPE_CHECKING:
    from snugfit.conversion.gguf.writer import GgufFile

log = logging.getLogger(__name__)

_ADDED_TOKENS = 64  # room for an image token, keeping the vocabulary a multiple that kernels like


@dataclass(frozen=True)
class Conversion:
    format: str
    lossless: bool
    losses: list[str]
    bytes: int  # of all tensors, or of the GGUF file

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


@torch.inference_mode()
def convert(
    model: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    format: str | None = None,
    engine: str | None = None,
    allow_lossy: bool = False,
    bits: int | None = None,
    refresh_from: str | os.PathLike[str] | None = None,
    copy: str | Sequence[str] = (),
    trust_remote_code: bool = False,
    overwrite: bool = False,
    progress: bool = True,
) -> Conversion:
    """Repacks a checkpoint into a format, or into what an engine loads (`--for`), one tensor at a time.

    `refresh_from` takes the tokenizer, chat template and generation config from that model.
    `copy` names files of the source to copy beside those that the model needs.
    """
    out, format, engine = Path(out).expanduser(), format and format_named(format), engine and engine_named(engine)
    if not format and not engine and not refresh_from:
        raise InputError("Say what to convert to, with --format or --for.")
    if bits not in (None, 4, 8):
        raise InputError(f"--bits {bits}: weights that are rounded again get 4 or 8.")
    if refresh_from and (format or engine or bits):
        raise InputError("--refresh-from copies the weights as they are. Convert in a second step.")
    checkpoint = Checkpoint(model)
    patterns = (copy,) if isinstance(copy, str) else tuple(copy)
    is_gguf = format == "gguf" or engine == "llama.cpp"
    check_output(out, checkpoint.folder, overwrite, is_gguf=is_gguf)
    if is_gguf:
        check_room_for_copies(out, patterns)
    source = MetaModel(checkpoint, trust_remote_code)
    require_unchanged(checkpoint)
    fetch_requested(model, patterns)
    failure = recorded_failure(checkpoint.folder)
    if failure:
        log.warning("%s failed its verification, and the output is marked as failed too: %s", model, failure[0])
    if refresh_from:
        refresh(source, SideFiles.of(checkpoint, patterns), refresh_from, out, overwrite)
        return Conversion(source.catalog.format, True, [], checkpoint.nbytes)
    if engine:
        plan = plan_for_engine(source.catalog, engine, format, bits)
    else:
        plan = plan_conversion(source.catalog, FORMATS[str(format)], bits)
    require_finite(checkpoint, source.entries.values())
    plan = checked_against_data(checkpoint, plan)
    losses = _announce(source, plan, allow_lossy, bits)

    if plan.format == "gguf":
        gguf = gguf_file(source, plan)
        disk_bytes = gguf.nbytes
        if names_a_file(out):
            write = partial(write_gguf, source, gguf)
        else:
            write = partial(_write_gguf_folder, source, gguf, _side_files(checkpoint, patterns, for_gguf=True))
    else:
        tokenizer = Tokenizer(source) if checkpoint.vision_encoder_folder else None
        plan, changes = _with_image_token(source, plan, tokenizer.add_image_token()) if tokenizer else (plan, {})
        destination = Destination(checkpoint, plan, _side_files(checkpoint, patterns, for_gguf=False))
        disk_bytes = destination.disk_bytes
        write = partial(_write_checkpoint, source, destination, tokenizer, changes)
    if (checkpoint.folder / REPORT_PAGE).exists():
        log.warning("Leaving out snugfit's card and report, which describe the checkpoint as it was.")
    check_disk(out, disk_bytes)
    with staged(out, overwrite, has_failed=bool(failure)) as folder, progress_bar("Converting", progress) as update:
        size = write(folder, update, failure)
    return Conversion(plan.format, not losses, losses, size)


def write_gguf(source: MetaModel, gguf: "GgufFile", folder: Path, update: ProgressCallback, failure: list[str]) -> int:
    def weight_of(index: int) -> Weight:
        move = gguf.moves[index]
        update(move.target.stem, index / len(gguf.moves))
        if scheme := move.target.scheme:
            return converted_weight(source.checkpoint, move, scheme)
        return read_weight(source.checkpoint, move.source)

    return gguf.write(folder, map(weight_of, range(len(gguf.moves))), failure=failure)


def _side_files(checkpoint: Checkpoint, patterns: tuple[str, ...], for_gguf: bool) -> SideFiles:
    side_files = SideFiles.of(checkpoint, patterns, for_gguf=for_gguf)
    side_files.note_left_out()
    return side_files


def _announce(source: MetaModel, plan: Plan, allow_lossy: bool, bits: int | None) -> list[str]:
    losses = [f"{cause} ({len(layers)} tensors, such as {layers[0]})" for cause, layers in plan.losses.items()]
    if losses and not allow_lossy:
        raise InputError(
            f"Converting to {plan.format} would change the weights: {'; '.join(losses)}.\n"
            "Pass --allow-lossy to go on. Compressing the original model loses less."
        )
    for loss in losses:
        log.warning("Lossy: %s.", loss)
    grids = [(m.source.scheme.bits, m.target.scheme.bits) for m in plan.moves if m.source.scheme and m.target.scheme]
    if widened := [pair for pair in grids if pair[0] < pair[1]]:
        log.warning("%d layers grow from %d to %d bits.", len(widened), *widened[0])
    if bits and not any(move.rounds_again for move in plan.moves):
        log.warning("--bits is not needed: no layer is rounded again.")
    if any(
        m.source.scheme and m.source.scheme.activations and not (m.target.scheme and m.target.scheme.activations)
        for m in plan.moves
    ):
        log.warning(
            "Engines will no longer quantize the activations, so outputs will be a little nearer the original's."
        )
    if plan.dropped:
        log.warning(
            "Leaving out %d tensors that mean nothing in %s, such as %s.",
            len(plan.dropped),
            plan.format,
            plan.dropped[0],
        )
    if plan.format == "gguf" and source.unknown:
        log.warning("GGUF has no place for these tensors: %s.", ", ".join(source.unknown[:5]))
    if plan.format != "gguf":
        for rule in broken_rules("vllm", planned_facts(source.checkpoint.config, plan.format, plan.entries)):
            log.warning("vLLM will not load this. %s", rule["reason"])
    return losses


def _write_gguf_folder(
    source: MetaModel,
    gguf: "GgufFile",
    side_files: SideFiles,
    folder: Path,
    update: ProgressCallback,
    failure: list[str],
) -> int:
    size = write_gguf(source, gguf, folder, update, failure)
    copy_files(side_files.folder, side_files.paths, folder)
    _restore_source_card(folder)
    _write_record(folder, {}, failure)  # it is what tells this model.gguf from one that --overwrite must keep
    return size


def _write_checkpoint(
    source: MetaModel,
    destination: Destination,
    tokenizer: Tokenizer | None,
    changes: dict[str, Any],
    folder: Path,
    update: ProgressCallback,
    failure: list[str],
) -> int:
    checkpoint, plan = source.checkpoint, destination.plan
    writer = destination.begin(folder)
    for index, move in enumerate(plan.moves):
        if scheme := move.target.scheme:
            update(move.target.stem, index / len(plan.moves))
            destination.write(writer, move, converted_weight(checkpoint, move, scheme))
    if tokenizer:
        save_processor(source, tokenizer.backend, folder)
    _restore_source_card(folder)
    destination.finish(writer, **changes)
    if failure:
        _write_record(folder, writer.checksums, failure)
    return destination.tensor_bytes


def _restore_source_card(folder: Path) -> None:
    """It has the licence."""
    if (folder / SOURCE_CARD).exists() and not (folder / CARD).exists():
        (folder / SOURCE_CARD).rename(folder / CARD)


def _write_record(folder: Path, checksums: dict[str, int], failure: list[str]) -> None:
    """Of the source's report only a failure is kept: its figures were measured on other bytes."""
    mark = {"report": {"passed": False, "problems": failure}} if failure else {}
    write_record(folder, checksums, **mark, files=file_digests(folder))


def _with_image_token(source: MetaModel, plan: Plan, token: int) -> tuple[Plan, dict[str, Any]]:
    """transformers looks the image token up in the embedding, so it needs a row there."""
    changes: dict[str, Any] = {"image_token_index": token}
    if token < (size := source.config.vocab_size):
        return plan, changes
    size += (token - size) // _ADDED_TOKENS * _ADDED_TOKENS + _ADDED_TOKENS
    log.warning("The vocabulary grows to %d, to hold an image token. The new rows repeat the first.", size)
    moves = [
        replace(move, target=replace(move.target, shape=(size, move.target.shape[1])))
        if move.target.name.endswith(("embed_tokens.weight", "lm_head.weight"))
        else move
        for move in plan.moves
    ]
    return replace(plan, moves=moves), changes | {
        "text_config": source.checkpoint.config["text_config"] | {"vocab_size": size}
    }
