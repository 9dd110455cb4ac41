"""`snugfit.bench`: how fast a model runs here, and how near that is to what the machine can do."""

import os
import random
import statistics
import time
from dataclasses import asdict, dataclass, replace
from math import prod
from typing import Any

import torch

from snugfit.checkpoint.reference import reference
from snugfit.config.engine_config import EngineConfig
from snugfit.config.settings import Settings
from snugfit.engine.core import Engine
from snugfit.engine.loading import load_engine
from snugfit.engine.sequence import Sequence
from snugfit.kernels.peaks import matmul_peak, memory_bandwidth
from snugfit.planner.device_map import DeviceMap
from snugfit.planner.inventory import EMBEDDING, EXPERT, VISION_ENCODER, Inventory
from snugfit.utils.errors import InputError, require_min

_SHORT_PROMPT = 4


@dataclass(frozen=True)
class Speed:
    """Tokens a second, each the median of the rounds. The last two fields are None unless one device has the model."""

    prompt_tps: float
    decode_tps: float
    batch_tps: float
    ranges: dict[str, tuple[float, float]]
    streams: int
    kernels: str
    bandwidth_bytes_per_second: float
    matmul_ops_per_second: float
    bandwidth_share: float | None  # the fraction of the memory bandwidth that decoding reaches
    matmul_share: float | None  # the fraction of the matmul peak that prefill reaches

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


@dataclass(frozen=True)
class _Rounds:
    """The tokens a second of every round, and what ran them. It holds no reference to the model."""

    speeds: dict[str, list[float]]  # by the field of Speed
    kernels: str
    device: torch.device
    dtype: torch.dtype
    device_map: DeviceMap


def bench(
    model: str | os.PathLike[str],
    *,
    prompt_tokens: int = 512,
    decode_tokens: int = 64,
    rounds: int = 3,
    revision: str | None = None,
    base_model: str | os.PathLike[str] | None = None,
    **memory: Any,
) -> Speed:
    """Times random tokens through the scheduler and the sampler. It takes the memory options of `load`."""
    require_min(1, prompt_tokens=prompt_tokens, decode_tokens=decode_tokens, rounds=rounds)
    config = Settings(**memory).resolve()
    if config.scheduler.num_draft_tokens:
        raise InputError("--speculate and --draft-model cannot go with bench: random tokens say nothing of them.")
    config = replace(config, scheduler=replace(config.scheduler, auto_draft_tokens=False))
    measured = _run_rounds(reference(model, revision, base_model), config, prompt_tokens, decode_tokens, rounds)

    # The model is gone by now, so the probes can use its memory.
    bandwidth = memory_bandwidth(measured.device)
    peak = matmul_peak(measured.kernels, measured.device, measured.dtype)

    medians = {name: statistics.median(values) for name, values in measured.speeds.items()}
    costs = measured.device_map.costs
    devices = measured.device_map.devices
    streamed_parts = [part for part in devices if part not in (EMBEDDING, VISION_ENCODER)]
    bandwidth_share = None
    matmul_share = None
    is_on_one_device = (
        len({devices[part] for part in streamed_parts}) == 1 and not measured.device_map.offloaded_experts
    )
    if config.parallel.world_size == 1 and is_on_one_device:
        on_gpu = measured.device.type != "cpu"
        bytes_per_token = sum(costs.size(part, on_gpu).active for part in streamed_parts)
        bandwidth_share = medians["decode_tps"] * bytes_per_token / bandwidth
        matmul_share = medians["prompt_tps"] * 2 * _active_weights(costs.inventory) / peak
    return Speed(
        prompt_tps=medians["prompt_tps"],
        decode_tps=medians["decode_tps"],
        batch_tps=medians["batch_tps"],
        ranges={name: (min(values), max(values)) for name, values in measured.speeds.items()},
        streams=costs.max_num_seqs,
        kernels=measured.kernels,
        bandwidth_bytes_per_second=bandwidth,
        matmul_ops_per_second=peak,
        bandwidth_share=bandwidth_share,
        matmul_share=matmul_share,
    )


def _run_rounds(
    model: str | os.PathLike[str], config: EngineConfig, prompt_tokens: int, decode_tokens: int, rounds: int
) -> _Rounds:
    loaded = load_engine(model, config)
    engine = loaded.engine
    runner = engine.runner
    timer = _Timer(engine, runner.meta_model.config.vocab_size)
    with loaded.exit_stack:
        longest = max(prompt_tokens, _SHORT_PROMPT + decode_tokens)
        if longest >= engine.max_model_len:
            raise InputError(f"This needs {longest + 1:,} tokens, and the context holds {engine.max_model_len:,}.")
        speeds = {
            "prompt_tps": [timer.prefill_speed(prompt_tokens) for _ in range(rounds)],
            "decode_tps": [timer.decode_speed(decode_tokens, streams=1) for _ in range(rounds)],
            "batch_tps": [timer.decode_speed(decode_tokens, streams=loaded.plan.max_num_seqs) for _ in range(rounds)],
        }
    loader = runner.model.blocks[-1].loader
    return _Rounds(speeds, loader.kernels.name, loader.device, loader.dtype, runner.device_map)


class _Timer:
    """Measures tokens a second on random prompts."""

    def __init__(self, engine: Engine, vocab_size: int) -> None:
        self.engine = engine
        self.vocabulary = range(vocab_size)
        self.rng = random.Random(0)

    def prefill_speed(self, prompt_tokens: int) -> float:
        sequence = self._random_sequence(prompt_tokens, max_tokens=1)
        self.engine.complete([sequence])
        return prompt_tokens / (sequence.first_token_at - sequence.created_at)

    def decode_speed(self, decode_tokens: int, streams: int) -> float:
        """Counts the tokens of all streams. The clock starts at the first token, which prefill yields."""
        sequences = [self._random_sequence(_SHORT_PROMPT, max_tokens=1 + decode_tokens) for _ in range(streams)]
        self.engine.complete(sequences)
        first_token_at = min(sequence.first_token_at for sequence in sequences)
        seconds_per_stream = (time.perf_counter() - first_token_at) / streams
        return decode_tokens / seconds_per_stream

    def _random_sequence(self, prompt_tokens: int, max_tokens: int) -> Sequence:
        tokens = self.rng.choices(self.vocabulary, k=prompt_tokens)
        return Sequence(tokens, max_tokens, cache_salt=self.rng.randbytes(8))  # the salt rules out prefix cache hits


def _active_weights(inventory: Inventory) -> float:
    """How many weights of the blocks' linear layers one token is multiplied by."""
    total: float = 0
    for block in inventory.blocks:
        for parameter, count in block.items.items():
            if not parameter.is_linear:
                continue
            weights: float = prod(parameter.shape) * count
            if parameter.role == EXPERT and block.block and block.block.moe:
                weights *= block.block.moe.top_k / block.block.moe.num_experts
            total += weights
    return total
