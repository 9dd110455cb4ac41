"""KL to the original, with every model read and run by stock transformers in float32."""

import json
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from common import read_articles

WINDOWS_PER_ARTICLE = 2
WINDOW_TOKENS = 512
CHATS = 64

Samples = list[list[int]]  # the token ids of each


def evaluation_sets(model: str, wiki: Path, gsm8k: Path) -> dict[str, Samples]:
    tokenizer = AutoTokenizer.from_pretrained(model)
    windows = []
    for article in read_articles(wiki):
        ids = tokenizer(article, verbose=False).input_ids
        for start in range(0, WINDOWS_PER_ARTICLE * WINDOW_TOKENS, WINDOW_TOKENS):
            window = ids[start : start + WINDOW_TOKENS]
            if len(window) == WINDOW_TOKENS:
                windows.append(window)

    chats = []
    for line in gsm8k.read_text().splitlines()[:CHATS]:
        problem = json.loads(line)
        messages = [
            {"role": "user", "content": problem["question"]},
            {"role": "assistant", "content": problem["answer"]},
        ]
        chats.append(tokenizer.apply_chat_template(messages, return_dict=False))
    return {"WikiText": windows, "GSM8K chats": chats}


@torch.no_grad()
def log_probabilities(model: str | Path, samples: Samples) -> Iterator[torch.Tensor]:
    loaded = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    # Unpacked this way, layers still round their inputs as the config says. FP4 unpacks to bfloat16, hence the cast.
    quantizer = getattr(loaded, "hf_quantizer", None)
    if quantizer:
        quantizer.compressor.decompress_model(loaded)
    torch.nn.Module.float(loaded)
    for sample in samples:
        yield loaded(torch.tensor([sample])).logits[0].log_softmax(-1)


def mean_kl(expected: Iterable[torch.Tensor], folder: Path, sets: dict[str, Samples]) -> dict[str, float]:
    """The KL a token on each set. `expected` is the original's log-probabilities for `all_samples(sets)`."""
    pairs = zip(expected, log_probabilities(folder, all_samples(sets)), strict=True)
    kl = {}
    for name, samples in sets.items():
        sample_kls = []
        for original, quantized in islice(pairs, len(samples)):
            sample_kls.append((original.exp() * (original - quantized)).sum().item())
        kl[name] = sum(sample_kls) / count_tokens(samples)
    return kl


def all_samples(sets: dict[str, Samples]) -> Samples:
    return [sample for samples in sets.values() for sample in samples]


def count_tokens(samples: Samples) -> int:
    return sum(len(sample) for sample in samples)


def describe_sets(sets: dict[str, Samples]) -> str:
    return ", ".join(f"{name}: {count_tokens(samples):,} tokens" for name, samples in sets.items())
