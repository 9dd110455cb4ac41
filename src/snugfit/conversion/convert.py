"""`snugfit.convert`: repacks a checkpoint into another format, one tensor at a time."""

import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from snugfit.architectures.meta_model import MetaModel
from snugfit.checkpoint.copying import SideFiles, copy_files, fetch_requested
from snugfit.checkpoint.header import TORCH_NAMES
from snugfit.checkpoint.output import GGUF_FILE, check_copy_target, check_disk, check_output, names_a_file, staged
from snugfit.checkpoint.ownership import file_digests
from snugfit.checkpoint.reader import Checkpoint
from snugfit.checkpoint.record import CARD, REPORT_PAGE, SOURCE_CARD, recorded_failure, require_unchanged, write_record
from snugfit.checkpoint.reference import reference
from snugfit.conversion.compatibility.facts import planned_facts
from snugfit.conversion.compatibility.plan import Plan, SourceEntries, plan_conversion, plan_for_engine
from snugfit.conversion.compatibility.rules import broken_rules, engine_named
from snugfit.conversion.compatibility.targets import FORMATS, format_named
from snugfit.conversion.destination import Destination
from snugfit.conversion.gguf import gguf_file, language_model_of
from snugfit.conversion.naming import converted_for, taken_apart, with_modules
from snugfit.conversion.refresh import refresh
from snugfit.conversion.regrid import checked_against_data, converted_weight
from snugfit.conversion.stacking import with_experts_stacked
from snugfit.formats.codecs.finite import require_finite
from snugfit.model.image_processor import save_processor
from snugfit.model.tokenizer import Tokenizer
from snugfit.utils.errors import InputError
from snugfit.utils.progress import ProgressCallback, progress_bar

if TYPE_CHECKING:
    from snugfit.conversion.gguf.writer import GgufFile

log = logging.getLogger(__name__)

_VOCAB_STEP = 64  # a vocabulary grows by a multiple of this for an image token, to keep a size that kernels like

# Takes the folder to fill, a progress callback and the reasons why the source failed verification. Returns bytes.
_WriteOutput = Callable[[Path, ProgressCallback, list[str]], int]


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
    revision: str | None = None,
    base_model: str | os.PathLike[str] | None = None,
    trust_remote_code: bool = False,
    overwrite: bool = False,
    progress: bool = True,
) -> Conversion:
    """Repacks a checkpoint into a format, or into what an engine loads (`--for`), one tensor at a time.

    `refresh_from` takes the tokenizer, chat template and generation config from that model.
    `copy` names files of the source to copy beside those that the model needs.
    """
    model = reference(model, revision, base_model)
    out = Path(out).expanduser()
    if format:
        format = format_named(format)
    if engine:
        engine = engine_named(engine)
    if not (format or engine or refresh_from) and names_a_file(out):
        format = "gguf"
    _check_options(format, engine, bits, is_refresh=bool(refresh_from))

    checkpoint = Checkpoint(model)
    patterns = (copy,) if isinstance(copy, str) else tuple(copy)
    is_gguf = format == "gguf" or engine == "llama.cpp"
    if is_gguf and (format not in (None, "gguf") or engine not in (None, "llama.cpp")):
        raise InputError(f"No conversion to {format} makes this load in {engine}. llama.cpp alone goes with GGUF.")
    for source_folder in checkpoint.source_folders:
        check_output(out, source_folder, overwrite, is_gguf=is_gguf)
    if is_gguf:
        check_copy_target(out, patterns)
    source = MetaModel(checkpoint, trust_remote_code)
    gguf_model = language_model_of(source) if is_gguf else None
    require_unchanged(checkpoint)
    fetch_requested(model, patterns)
    failure = recorded_failure(checkpoint.folder)
    if failure:
        log.warning("%s failed its verification, and the output is marked as failed too: %s", model, failure[0])

    if refresh_from:
        if checkpoint.adapter:
            raise InputError("--refresh-from copies the weights as they are, and MODEL is an adapter. Merge it first.")
        side_files = SideFiles.of(checkpoint, patterns)
        refresh(source, side_files, source=refresh_from, out=out, overwrite=overwrite)
        return Conversion(format=source.catalog.format, lossless=True, losses=[], bytes=checkpoint.nbytes)

    if checkpoint.adapter:
        dtype_name = TORCH_NAMES[source.catalog.model_dtype]
        log.warning("The adapter is merged into its base, and the sums are rounded to %s.", dtype_name)
    plan = gguf_model.plan(bits) if gguf_model else _plan(source, format, engine, bits)
    require_finite(checkpoint, source.entries.values())
    plan = with_modules(checked_against_data(checkpoint, plan), source)
    if not gguf_model:
        plan = with_experts_stacked(plan, source)
    losses = _check_losses(plan, allow_lossy)
    _warn_about_schemes(plan, bits)
    _warn_about_format(source, plan)

    if gguf_model:
        write, disk_bytes = _prepare_gguf(gguf_file(gguf_model, plan), patterns, is_single_file=names_a_file(out))
    else:
        write, disk_bytes = _prepare_checkpoint(source, plan, patterns)
    if (checkpoint.folder / REPORT_PAGE).exists():
        log.warning("Leaving out snugfit's card and report, which describe the checkpoint as it was.")
    check_disk(out, disk_bytes)
    with staged(out, overwrite, has_failed=bool(failure)) as folder, progress_bar("Converting", progress) as update:
        size = write(folder, update, failure)
    return Conversion(format=plan.format, lossless=not losses, losses=losses, bytes=size)


def _plan(source: MetaModel, format: str | None, engine: str | None, bits: int | None) -> Plan:
    converted = converted_for(engine, source)
    entries = SourceEntries(
        stacked=taken_apart(source, converted),
        separated=taken_apart(source, converted | source.name_map.expert_parameters),
    )
    if engine:
        return plan_for_engine(source.catalog, engine, format, bits, entries)
    return plan_conversion(source.catalog, FORMATS[str(format)], bits, source=entries)


def _check_options(format: str | None, engine: str | None, bits: int | None, is_refresh: bool) -> None:
    if not format and not engine and not is_refresh:
        raise InputError("Say what to convert to, with --format or --for.")
    if bits not in (None, 4, 8):
        raise InputError(f"--bits {bits}: weights that are rounded again get 4 or 8.")
    if is_refresh and (format or engine or bits):
        raise InputError("--refresh-from copies the weights as they are. Convert in a second step.")


def _check_losses(plan: Plan, allow_lossy: bool) -> list[str]:
    """Refuses a lossy conversion unless it is allowed. Logs each loss, and returns them all."""
    losses = [f"{cause} ({len(layers)} tensors, such as {layers[0]})" for cause, layers in plan.losses.items()]
    if losses and not allow_lossy:
        raise InputError(
            f"Converting to {plan.format} would change the weights: {'; '.join(losses)}.\n"
            "Pass --allow-lossy to go on. Compressing the original model loses less."
        )
    for loss in losses:
        log.warning("Lossy: %s.", loss)
    return losses


def _warn_about_schemes(plan: Plan, bits: int | None) -> None:
    widened = []
    drops_activations = False
    for move in plan.moves:
        before = move.source.scheme
        after = move.target.scheme
        if before is None:
            continue
        if after and before.bits < after.bits:
            widened.append((before.bits, after.bits))
        if before.activations and (after is None or not after.activations):
            drops_activations = True
    if widened:
        old_bits, new_bits = widened[0]
        log.warning("%d layers grow from %d to %d bits.", len(widened), old_bits, new_bits)
    if bits and not plan.requantizes:
        log.warning("--bits is not needed: no layer is rounded again.")
    if drops_activations:
        log.warning(
            "Engines will no longer quantize the activations, so outputs will be a little nearer the original's."
        )


def _warn_about_format(source: MetaModel, plan: Plan) -> None:
    dropped = plan.dropped
    if dropped:
        log.warning(
            "Leaving out %d tensors that mean nothing in %s, such as %s.", len(dropped), plan.format, dropped[0]
        )
    if plan.format != "gguf":
        facts = planned_facts(source.checkpoint.config, plan.format, plan.entries)
        for rule in broken_rules("vllm", facts):
            log.warning("vLLM will not load this. %s", rule["reason"])


def _prepare_gguf(gguf: "GgufFile", patterns: tuple[str, ...], is_single_file: bool) -> tuple[_WriteOutput, int]:
    """Makes every check that needs no writing. Returns the function that writes, and the disk space it needs."""
    gguf.log_notes()
    if is_single_file:
        return partial(_write_gguf, gguf), gguf.nbytes
    side_files = SideFiles.of(gguf.model.source.checkpoint, patterns, for_gguf=True)
    side_files.note_left_out()
    return partial(_write_gguf_folder, gguf, side_files), gguf.nbytes


def _prepare_checkpoint(source: MetaModel, plan: Plan, patterns: tuple[str, ...]) -> tuple[_WriteOutput, int]:
    """As `_prepare_gguf`, for the safetensors formats."""
    checkpoint = source.checkpoint
    tokenizer = None
    config_changes: dict[str, Any] = {}
    if checkpoint.vision_encoder_folder:  # the original LLaVA layout, whose tokenizer may have no image token
        tokenizer = Tokenizer(source)
        plan, config_changes = _with_image_token(source, plan, tokenizer.add_image_token())
    side_files = SideFiles.of(checkpoint, patterns)
    side_files.note_left_out()
    destination = Destination(checkpoint, plan, side_files)
    return partial(_write_checkpoint, source, destination, tokenizer, config_changes), destination.disk_bytes


def _write_gguf(gguf: "GgufFile", folder: Path, update: ProgressCallback, failure: list[str]) -> int:
    return gguf.write(folder / GGUF_FILE, update, failure)


def _write_gguf_folder(
    gguf: "GgufFile", side_files: SideFiles, folder: Path, update: ProgressCallback, failure: list[str]
) -> int:
    size = _write_gguf(gguf, folder, update, failure)
    copy_files(side_files.folder, side_files.paths, folder)
    _restore_source_card(folder)
    # snugfit.json lets --overwrite tell this model.gguf from one of the user's, which it must keep.
    _write_record(folder, checksums={}, failure=failure)
    return size


def _write_checkpoint(
    source: MetaModel,
    destination: Destination,
    tokenizer: Tokenizer | None,
    config_changes: dict[str, Any],
    folder: Path,
    update: ProgressCallback,
    failure: list[str],
) -> int:
    moves = destination.plan.moves
    writer = destination.begin(folder)
    for index, move in enumerate(moves):
        scheme = move.target.scheme
        if scheme:
            update(move.target.stem, index / len(moves))
            destination.write(writer, move, converted_weight(source.checkpoint, move, scheme))
    if tokenizer:
        save_processor(source, tokenizer.backend, folder)
    _restore_source_card(folder)
    destination.finish(writer, **config_changes)
    if failure:
        _write_record(folder, writer.checksums, failure)
    return destination.tensor_bytes


def _restore_source_card(folder: Path) -> None:
    """Makes the source's model card the output's, since it names the licence."""
    if (folder / SOURCE_CARD).exists() and not (folder / CARD).exists():
        (folder / SOURCE_CARD).rename(folder / CARD)


def _write_record(folder: Path, checksums: dict[str, int], failure: list[str]) -> None:
    """Keeps only the failure of the source's report, because its figures were measured on other bytes."""
    sections: dict[str, Any] = {}
    if failure:
        sections["report"] = {"passed": False, "problems": failure}
    sections["files"] = file_digests(folder)
    write_record(folder, checksums, **sections)


def _with_image_token(source: MetaModel, plan: Plan, token_id: int) -> tuple[Plan, dict[str, Any]]:
    """Gives the image token a row in the embedding, where transformers looks it up.

    Returns the new plan and the changes to the config.
    """
    config_changes: dict[str, Any] = {"image_token_index": token_id}
    vocab_size = source.config.vocab_size
    if token_id < vocab_size:
        return plan, config_changes
    steps = (token_id - vocab_size) // _VOCAB_STEP + 1
    vocab_size += steps * _VOCAB_STEP
    log.warning("The vocabulary grows to %d, to hold an image token. The new rows repeat the first.", vocab_size)
    moves = []
    for move in plan.moves:
        if move.target.name.endswith(("embed_tokens.weight", "lm_head.weight")):
            target = replace(move.target, shape=(vocab_size, move.target.shape[1]))
            move = replace(move, target=target)
        moves.append(move)
    config_changes["text_config"] = source.checkpoint.config["text_config"] | {"vocab_size": vocab_size}
    return replace(plan, moves=moves), config_changes
