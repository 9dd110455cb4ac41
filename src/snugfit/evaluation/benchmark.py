"""`snugfit.bench`: how fast a model runs here, and how near that is to what the machine can do."""

import os
import random
import statistics
import time
from dataclasses import asdict, dataclass
from functools import partial
from math import prod
from typing import Any

from snugfit.config.settings import Settings
from snugfit.engine.core import Engine
from snugfit.engine.loading import Loaded, load_engine
from snugfit.engine.sequence import Sequence
from snugfit.kernels.peaks import matmul_peak, memory_bandwidth
from snugfit.model.loader import Loader
from snugfit.planner.device_map import Seating
from snugfit.planner.inventory import EMBEDDING, TOWER
from snugfit.utils.errors import InputError, require_at_least

_SHORT_PROMPT = 4


@dataclass(frozen=True)
class Speed:
    """Tokens a second, each the median of the rounds. Shares are None unless one device holds the model."""

    prompt_tps: float
    decode_tps: float
    batch_tps: float
    ranges: dict[str, tuple[float, float]]
    streams: int
    kernels: str
    bandwidth_bytes_per_second: float
    matmul_ops_per_second: float
    bandwidth_share: float | None  # that decoding reaches
    matmul_share: float | None  # that a prompt reaches

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


def bench(
    model: str | os.PathLike[str],
    *,
    prompt_tokens: int = 512,
    decode_tokens: int = 64,
    rounds: int = 3,
    **memory: Any,
) -> Speed:
    """On random tokens, through the scheduler and sampler. It takes the memory options of `load`."""
    require_at_least(1, prompt_tokens=prompt_tokens, decode_tokens=decode_tokens, rounds=rounds)
    if (settings := Settings(**memory)).guesses:
        raise InputError("--speculate and --draft-model cannot go with bench: random tokens say nothing of them.")
    speeds, loader, seating = _measured(load_engine(model, settings), prompt_tokens, decode_tokens, rounds)
    name, device, dtype = loader.kernels.name, loader.device, loader.dtype
    del loader  # with the model gone, the probes take its memory
    bandwidth, peak = memory_bandwidth(device), matmul_peak(name, device, dtype)
    prompt, decode, batch = map(statistics.median, speeds.values())
    is_alone = settings.ranks == 1 and len({seating.tiers[part] for part in _read_parts(seating)}) == 1
    read = sum(seating.costs.size(part, device.type != "cpu").active for part in _read_parts(seating))
    return Speed(
        *(prompt, decode, batch),
        ranges={name: (min(values), max(values)) for name, values in speeds.items()},
        streams=settings.sequences,
        kernels=name,
        bandwidth_bytes_per_second=bandwidth,
        matmul_ops_per_second=peak,
        bandwidth_share=decode * read / bandwidth if is_alone else None,
        matmul_share=prompt * 2 * _weights_a_token(seating) / peak if is_alone else None,
    )


def _measured(loaded: Loaded, prompt: int, answer: int, rounds: int) -> tuple[dict[str, list[float]], Loader, Seating]:
    engine, timed = loaded.engine, partial(_timed, loaded.engine, random.Random(0))
    with loaded.afterwards:
        if (longest := max(prompt, _SHORT_PROMPT + answer)) >= engine.max_model_len:
            raise InputError(f"This needs {longest + 1:,} tokens, and the context holds {engine.max_model_len:,}.")
        speeds = {
            "prompt_tps": [prompt / timed(1, prompt, 0)[0] for _ in range(rounds)],
            "decode_tps": [answer / timed(1, _SHORT_PROMPT, answer)[1] for _ in range(rounds)],
            "batch_tps": [answer / timed(loaded.plan.max_num_seqs, _SHORT_PROMPT, answer)[1] for _ in range(rounds)],
        }
    return speeds, engine.decoder.parts.blocks[-1].loader, engine.decoder.seating


def _timed(engine: Engine, chance: random.Random, streams: int, prompt: int, answer: int) -> tuple[float, float]:
    """Seconds until the first token, and after it for each stream."""
    vocabulary = range(engine.decoder.skeleton.config.vocab_size)
    sequences = [
        Sequence(chance.choices(vocabulary, k=prompt), 1 + answer, salt=chance.randbytes(8)) for _ in range(streams)
    ]
    engine.complete(sequences)
    first = min(sequence.first_token_at for sequence in sequences)
    return first - sequences[0].created_at, (time.perf_counter() - first) / streams


def _read_parts(seating: Seating) -> list[int | str]:
    return [part for part in seating.tiers if part not in (EMBEDDING, TOWER)]


def _weights_a_token(seating: Seating) -> float:
    inventory = seating.costs.inventory
    return sum(
        prod(item.shape)
        * count
        * (inventory.shape.experts_a_token / inventory.shape.experts if ".experts." in item.name else 1)
        for block in inventory.blocks
        for item, count in block.items.items()
        if item.is_linear
    )
