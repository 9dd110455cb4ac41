"""Measures the activations of a full step by running the model on the meta device, where tensors take no memory."""

import logging

import torch

from snugfit.architectures.dry_pass.meta_run import MetaRun
from snugfit.architectures.dry_pass.model_spec import quietly_on_cpu
from snugfit.architectures.meta_model import MetaModel
from snugfit.architectures.spec import ActivationPeak, ActivationSpec
from snugfit.config.constants import MAX_BATCHED_TOKENS
from snugfit.utils.units import ceil_div

log = logging.getLogger(__name__)


def activations_by_itemsize(meta_model: MetaModel) -> dict[int, ActivationSpec]:
    """It is empty for a model of blocks like Llama's, whose activations follow from their layers' sizes."""
    spec = meta_model.spec
    if spec.is_chained and all(block.plain and block.plain.is_llama_like for block in spec.blocks):
        return {}
    try:
        in_float32 = measure_activations(meta_model, torch.float32)
    except Exception as error:  # the model's code may raise anything if it needs values
        cause = str(error).partition("\n")[0]
        log.warning("The memory of activations is only estimated: the model cannot run without values (%.200s).", cause)
        return {}
    try:
        in_16_bits = measure_activations(meta_model, torch.bfloat16)
    except RuntimeError:  # it mixes dtypes, and float32 is an upper bound
        in_16_bits = in_float32
    return {torch.float32.itemsize: in_float32, torch.bfloat16.itemsize: in_16_bits}


def measure_activations(meta_model: MetaModel, dtype: torch.dtype) -> ActivationSpec:
    spec = meta_model.spec
    num_tokens = MAX_BATCHED_TOKENS
    if spec.general_reason:  # two prefills and two decodes must fit the context
        num_tokens = max(1, min(num_tokens, spec.max_model_len // 2 - 1))
    with quietly_on_cpu(), torch.inference_mode(False), torch.no_grad():  # inference mode hides an einsum's copies
        run = MetaRun(meta_model, dtype)
        with run.counter:
            prefill = run.step(num_tokens)
            handed_on = ceil_div(run.handed_on, num_tokens)
            if spec.general_reason:
                return ActivationSpec(frozenset(_general_peaks(run, num_tokens, prefill)), handed_on)
    return ActivationSpec(frozenset([ActivationPeak(max(prefill.values()) / num_tokens)]), handed_on)


def _general_peaks(run: MetaRun, num_tokens: int, short_prefill: dict[str, int]) -> list[ActivationPeak]:
    """A prefill and a decode at each of two lengths show how each module grows with its keys."""
    takes_chunks = run.spec.takes_chunks
    short_decode = run.step(1)
    if not takes_chunks:
        run.restart()
    long_prefill = run.step(num_tokens if takes_chunks else 2 * num_tokens)
    long_decode = run.step(1)

    peaks = []
    for module, first in short_prefill.items():
        per_key = max(0, long_decode.get(module, 0) - short_decode.get(module, 0)) / num_tokens
        if takes_chunks:
            per_score = max(0, long_prefill.get(module, 0) - first - per_key * num_tokens) / num_tokens**2
        else:  # it has twice the tokens, and four times the scores
            per_score = max(0, long_prefill.get(module, 0) - 2 * first) / (2 * num_tokens**2)
        per_token = max(0, first / num_tokens - per_key - per_score * num_tokens)
        peaks.append(ActivationPeak(per_token, per_key, per_score))
    return peaks
