"""Calibration text: from the user's data, or written by the model itself."""

import logging
import os
import random
import sys
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import islice

import torch

from snugfit.architectures.meta_model import MetaModel
from snugfit.compression.calibration.data_parallel import DataParallelGroup
from snugfit.config.engine_config import (
    CacheConfig,
    EngineConfig,
    ModelConfig,
    SchedulerConfig,
)
from snugfit.data import read_records
from snugfit.data.windows import MultimodalWindow, Window, shuffled_windows, take_tokens
from snugfit.distributed.group import ProcessGroup
from snugfit.engine.core import Engine
from snugfit.engine.model_runner import ModelRunner
from snugfit.engine.sampler import SamplingParams
from snugfit.engine.sequence import Sequence
from snugfit.model.tokenizer import Tokenizer, has_tokenizer
from snugfit.planner.budgets import Budget
from snugfit.planner.inventory import Inventory, built_inventory
from snugfit.planner.planner import Placement, Planner
from snugfit.utils.errors import InputError
from snugfit.utils.progress import ProgressCallback

log = logging.getLogger(__name__)

DATA_SEQ_LEN, GENERATED_SEQ_LEN = 512, 256
_MIN_SAMPLES = 64
_TOKENS_PER_COLUMN = 8  # of the widest layer, for a well-conditioned Gram matrix
_HELD_OUT_TOKENS = 1024
_CPU_STREAMS, _GPU_STREAMS = 32, 256


@dataclass(frozen=True)
class CalibrationSize:
    samples: int
    seq_len: int
    count_samples: bool  # the user gave a number of samples; otherwise short ones are made up for with more

    @classmethod
    def choose(
        cls, meta_model: MetaModel, samples: int | None, seq_len: int | None, default_seq_len: int
    ) -> "CalibrationSize":
        limit = meta_model.max_model_len
        if seq_len and seq_len > limit:
            log.warning("--seq-len %d is more than the model's context, so %d is used.", seq_len, limit)
        seq_len = min(seq_len or default_seq_len, limit)
        widest = max((entry.shape[1] for _, entry in meta_model.linears(0)), default=0)
        return cls(samples or max(_MIN_SAMPLES, _TOKENS_PER_COLUMN * widest // seq_len), seq_len, samples is not None)


def read_windows(
    meta_model: MetaModel,
    data: str | os.PathLike[str],
    column: str | None,
    amount: CalibrationSize,
    seed: int,
    max_memory: int | None = None,
) -> tuple[list[Window], list[Window]]:
    """Windows to calibrate on, and others for the proof if any are left."""
    records = (
        amount.samples + 8 if amount.count_samples else amount.samples * (8 if meta_model.family.takes_images else 32)
    )
    windows = shuffled_windows(
        read_records(data, column, max_memory), Tokenizer(meta_model), amount.seq_len, seed, records
    )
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
    whole = (window if isinstance(window, MultimodalWindow) else window[:DATA_SEQ_LEN] for window in windows)
    unseen = (window for window in whole if isinstance(window, MultimodalWindow) or tuple(window) not in seen)
    return chosen, take_tokens(unseen, _HELD_OUT_TOKENS)


@dataclass(frozen=True)
class TextGenerator:
    """The copy of the model that writes its own calibration text."""

    bits: int | None  # None is the original
    batch_size: int  # windows written at once

    def placement(self, inventory: Inventory, seq_len: int, device: torch.device) -> Placement:
        """All on one device, without the vision tower, whatever that takes."""
        inventory = replace(inventory, spec=replace(inventory.spec, vision=None), vision_encoder=None)
        config = EngineConfig(
            model=ModelConfig(load_in_bits=self.bits),
            cache=CacheConfig(max_model_len=seq_len, num_seqs=self.batch_size),
            scheduler=SchedulerConfig(max_num_seqs=self.batch_size),
        )
        budget = Budget({} if device.type == "cpu" else {str(device): sys.maxsize}, sys.maxsize, 0)
        return Planner.of(inventory, config, [budget]).best()


def text_generators(device: torch.device, samples: int) -> list[TextGenerator]:
    """Best first. On a CPU, 8 bits are also faster than the original."""
    most = _CPU_STREAMS if device.type == "cpu" else _GPU_STREAMS
    widths = (8, 4) if device.type == "cpu" else (None, 8, 4)
    return [TextGenerator(bits, min(samples, most // fewer)) for bits in widths for fewer in (1, 2, 4, 8)]


def generate_windows(
    meta_model: MetaModel,
    amount: CalibrationSize,
    seed: int,
    ranks: DataParallelGroup,
    author: TextGenerator,
    update: ProgressCallback,
) -> list[Window]:
    rng, sampling = random.Random(seed), SamplingParams(temperature=1.0)
    sequences = [
        Sequence(opening, amount.seq_len - len(opening), sampling, rng=random.Random(rng.random()))
        for opening in _openings(meta_model, amount, rng)
    ]
    label = f"the model{f' at {author.bits} bits' if author.bits else ''}"

    def write(own: list[Sequence]) -> list[Window]:
        placement, total = (
            author.placement(built_inventory(meta_model), amount.seq_len, ranks.device),
            len(own) * amount.seq_len,
        )
        with ExitStack() as exit_stack:
            engine = Engine(ModelRunner(meta_model, placement, ProcessGroup(), exit_stack), placement.config)
            engine.complete(own, lambda: update(label, sum(len(sequence.tokens) for sequence in own) / total))
        return [sequence.tokens for sequence in own]

    return ranks.map_sharded(write, sequences)


def _openings(meta_model: MetaModel, amount: CalibrationSize, rng: random.Random) -> list[Window]:
    """Half open a user's turn, for chat. Half are one random token, for everything else."""
    tokenizer = Tokenizer(meta_model) if has_tokenizer(meta_model.checkpoint.folder) else None
    start = tokenizer.start if tokenizer else []
    turn = tokenizer.open_user_turn() if tokenizer and tokenizer.has_template else []
    return [
        turn if index % 2 and 0 < len(turn) < amount.seq_len else [*start, rng.randrange(meta_model.config.vocab_size)]
        for index in range(amount.samples)
    ]
