"""Calibration text: from the user's data, or written by the model itself."""

import logging
import os
import random
from dataclasses import dataclass
from itertools import islice
from math import prod

import torch

from snugfit.data import read_records
from snugfit.data.windows import Window, shuffled_windows, take_tokens
from snugfit.engine.core import Engine
from snugfit.engine.loading import choose_loader, weight_bytes
from snugfit.engine.sampler import Sampling
from snugfit.engine.sequence import Sequence
from snugfit.errors import DoesNotFitError, InputError
from snugfit.machine import format_size
from snugfit.model.decoder import Decoder
from snugfit.model.devices import free_memory
from snugfit.model.skeleton import Skeleton
from snugfit.model.tokenizer import Tokenizer, has_tokenizer
from snugfit.progress import Update

log = logging.getLogger(__name__)

DATA_SEQ_LEN, OWN_SEQ_LEN = 512, 256
_LEAST_SAMPLES = 64
_TOKENS_PER_COLUMN = 8  # of the widest layer, for a well-conditioned Gram matrix
_HELD_OUT_TOKENS = 1024
_WRITING_SHARE = 0.7  # of free memory, for the weights of the model that writes
_CPU_WRITERS, _GPU_WRITERS = 32, 256


@dataclass(frozen=True)
class Amount:
    samples: int
    seq_len: int
    count_samples: bool  # the user gave a number of samples; otherwise short ones are made up for with more

    @classmethod
    def choose(cls, skeleton: Skeleton, samples: int | None, seq_len: int | None, default_seq_len: int) -> "Amount":
        limit = skeleton.config.max_position_embeddings
        if seq_len and seq_len > limit:
            log.warning("--seq-len %d is more than the model's context, so %d is used.", seq_len, limit)
        seq_len = min(seq_len or default_seq_len, limit)
        widest = max(entry.shape[1] for _, entry in skeleton.linears(0))
        return cls(samples or max(_LEAST_SAMPLES, _TOKENS_PER_COLUMN * widest // seq_len), seq_len, samples is not None)


def read_text(
    skeleton: Skeleton, data: str | os.PathLike[str], amount: Amount, seed: int
) -> tuple[list[Window], list[Window]]:
    """Windows to calibrate on, and others for the proof if any are left."""
    records = amount.samples + 8 if amount.count_samples else amount.samples * 32
    windows = shuffled_windows(read_records(data), Tokenizer(skeleton), amount.seq_len, seed, records)
    if amount.count_samples:
        chosen = list(islice(windows, amount.samples))
    else:
        chosen = take_tokens(windows, amount.samples * amount.seq_len)
    if not chosen:
        raise InputError(f"{data} holds no text to calibrate on.")
    tokens = sum(map(len, chosen))
    if len(chosen) < amount.samples and tokens < amount.samples * amount.seq_len:
        log.warning(
            "%s gives only %d of %d samples, %s tokens in all.", data, len(chosen), amount.samples, f"{tokens:,}"
        )
    seen = set(map(tuple, chosen))
    unseen = (window[:DATA_SEQ_LEN] for window in windows if tuple(window) not in seen)
    return chosen, take_tokens(unseen, _HELD_OUT_TOKENS)


def choose_writer_bits(skeleton: Skeleton, device: torch.device) -> int | None:
    """The width at which the model writes its own text; None is the original. On a CPU, 8 bits are also faster."""
    in_blocks = [entry for index in range(len(skeleton.blocks)) for _, entry in skeleton.linears(index)]
    around = weight_bytes(skeleton) - sum(
        skeleton.checkpoint.tensors[name].nbytes for e in in_blocks for name in e.tensors
    )
    sizes: dict[int | None, float] = {} if device.type == "cpu" else {None: weight_bytes(skeleton)}
    for bits in (8, 4):
        sizes[bits] = 1.5 * around + sum(prod(entry.shape) for entry in in_blocks) * (bits + 0.5) / 8
    free = free_memory(device)
    for choice, size in sizes.items():
        if size <= _WRITING_SHARE * free:
            return choice
    raise DoesNotFitError(
        "With no --data the model writes its own calibration text, which needs "
        f"{format_size(sizes[4] / _WRITING_SHARE)}, and {device} has {format_size(free)} free. "
        "Pass --data, or --algorithm rtn."
    )


def write_text(
    skeleton: Skeleton, amount: Amount, seed: int, device: torch.device, bits: int | None, update: Update
) -> list[Window]:
    chance = random.Random(seed)
    sequences = [
        Sequence(
            opening, amount.seq_len - len(opening), Sampling(temperature=1.0), chance=random.Random(chance.random())
        )
        for opening in _openings(skeleton, amount, chance)
    ]
    writers = _CPU_WRITERS if device.type == "cpu" else _GPU_WRITERS
    engine = Engine(Decoder(choose_loader(skeleton, device, None, round_to=bits)), amount.seq_len, writers)
    label = f"the model{f' at {bits} bits' if bits else ''}"
    total = amount.samples * amount.seq_len
    engine.complete(sequences, lambda: update(label, sum(len(sequence.tokens) for sequence in sequences) / total))
    return [sequence.tokens for sequence in sequences]


def _openings(skeleton: Skeleton, amount: Amount, chance: random.Random) -> list[Window]:
    """Half open a user's turn, for chat. Half are one random token, for everything else."""
    tokenizer = Tokenizer(skeleton) if has_tokenizer(skeleton) else None
    start = tokenizer.start if tokenizer else []
    turn = tokenizer.open_user_turn() if tokenizer and tokenizer.has_template else []
    return [
        turn if index % 2 and 0 < len(turn) < amount.seq_len else [*start, chance.randrange(skeleton.config.vocab_size)]
        for index in range(amount.samples)
    ]
