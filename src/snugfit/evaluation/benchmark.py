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
from snugfit.engine.loading import LoadedEngine, load_engine
from snugfit.engine.sequence import Sequence
from snugfit.kernels.peaks import matmul_peak, memory_bandwidth
from snugfit.model.loader import Loader
from snugfit.planner.device_map import DeviceMap
from snugfit.planner.inventory import EMBEDDING, VISION_ENCODER
from snugfit.utils.errors import InputError, require_min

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
    require_min(1, prompt_tokens=prompt_tokens, decode_tokens=decode_tokens, rounds=rounds)
    config = Settings(**memory).resolve()
    if config.scheduler.num_draft_tokens:
        raise InputError("--speculate and --draft-model cannot go with bench: random tokens say nothing of them.")
    speeds, loader, device_map = _measured(load_engine(model, config), prompt_tokens, decode_tokens, rounds)
    name, device, dtype = loader.kernels.name, loader.device, loader.dtype
    del loader  # with the model gone, the probes take its memory
    bandwidth, peak = memory_bandwidth(device), matmul_peak(name, device, dtype)
    prompt, decode, batch = map(statistics.median, speeds.values())
    is_alone = (
        config.parallel.world_size == 1 and len({device_map.devices[part] for part in _read_parts(device_map)}) == 1
    )
    read = sum(device_map.costs.size(part, device.type != "cpu").active for part in _read_parts(device_map))
    return Speed(
        *(prompt, decode, batch),
        ranges={name: (min(values), max(values)) for name, values in speeds.items()},
        streams=config.scheduler.max_num_seqs,
        kernels=name,
        bandwidth_bytes_per_second=bandwidth,
        matmul_ops_per_second=peak,
        bandwidth_share=decode * read / bandwidth if is_alone else None,
        matmul_share=prompt * 2 * _weights_a_token(device_map) / peak if is_alone else None,
    )


def _measured(
    loaded: LoadedEngine, prompt: int, answer: int, rounds: int
) -> tuple[dict[str, list[float]], Loader, DeviceMap]:
    engine, timed = loaded.engine, partial(_timed, loaded.engine, random.Random(0))
    with loaded.exit_stack:
        if (longest := max(prompt, _SHORT_PROMPT + answer)) >= engine.max_model_len:
            raise InputError(f"This needs {longest + 1:,} tokens, and the context holds {engine.max_model_len:,}.")
        speeds = {
            "prompt_tps": [prompt / timed(1, prompt, 0)[0] for _ in range(rounds)],
            "decode_tps": [answer / timed(1, _SHORT_PROMPT, answer)[1] for _ in range(rounds)],
            "batch_tps": [answer / timed(loaded.plan.max_num_seqs, _SHORT_PROMPT, answer)[1] for _ in range(rounds)],
        }
    return speeds, engine.runner.model.blocks[-1].loader, engine.runner.device_map


def _timed(engine: Engine, rng: random.Random, streams: int, prompt: int, answer: int) -> tuple[float, float]:
    """Seconds until the first token, and after it for each stream."""
    vocabulary = range(engine.runner.meta_model.config.vocab_size)
    sequences = [Sequence(rng.choices(vocabulary, k=prompt), 1 + answer, salt=rng.randbytes(8)) for _ in range(streams)]
    engine.complete(sequences)
    first = min(sequence.first_token_at for sequence in sequences)
    return first - sequences[0].created_at, (time.perf_counter() - first) / streams


def _read_parts(device_map: DeviceMap) -> list[int | str]:
    return [part for part in device_map.devices if part not in (EMBEDDING, VISION_ENCODER)]


def _weights_a_token(device_map: DeviceMap) -> float:
    inventory = device_map.costs.inventory
    return sum(
        prod(item.shape)
        * count
        * (inventory.spec.num_experts_per_token / inventory.spec.num_experts if ".experts." in item.name else 1)
        for block in inventory.blocks
        for item, count in block.items.items()
        if item.is_linear
    )
