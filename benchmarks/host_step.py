"""The host's own work for one decode step, which a GPU hides only if it is shorter than the step.

The model is a stub with 16 logits a row, so that what a GPU would compute takes next to no time. What is left is
scheduling, the inputs' arrays, launching the sampler and taking its results. --text adds the server's detokenizing.
"""

import argparse
import random
import statistics
import time

import torch

import snugfit
from snugfit.config.constants import pages_for
from snugfit.engine.answering import Answering
from snugfit.engine.page_pool import PagePool
from snugfit.engine.sampler import Sampler
from snugfit.engine.sampling_params import SamplingParams
from snugfit.engine.sequence import Sequence
from snugfit.server.generation import Generation

VOCAB_SIZE = 16
SAMPLINGS = {
    "greedy": SamplingParams(),
    "top-p": SamplingParams(0.8, top_p=0.95),
    "top-k, top-p and penalties": SamplingParams(0.8, top_p=0.95, top_k=8, presence_penalty=1.0),
}


def step_seconds(model, sampling, arguments):
    engine = model._engine
    rng = random.Random(0)
    tokens = range(VOCAB_SIZE)
    generations = {}
    for index in range(arguments.sequences):
        sequence = Sequence(rng.choices(tokens, k=arguments.context), 10**6, sampling)
        text = Answering(model._prompts.tokenizer, sequence.tokens).text([], frozenset())
        generations[sequence] = Generation(index, sequence, text)

    seconds = []
    with engine.submitted(list(generations)):
        while len(seconds) < arguments.steps:
            start = time.perf_counter()
            changed = engine.step()
            if arguments.text:
                for sequence in changed:
                    generations[sequence].next_output()
            if len(changed) == arguments.sequences:
                seconds.append(time.perf_counter() - start)
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a tiny model with a context above --context")
    parser.add_argument("--sequences", type=int, default=64)
    parser.add_argument("--context", type=int, default=1024)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--text", action="store_true")
    arguments = parser.parse_args()

    torch.set_num_threads(1)
    num_tokens = arguments.sequences * (arguments.context + 2 * arguments.steps)
    model = snugfit.load(arguments.model, device="cpu", max_num_seqs=arguments.sequences)
    engine = model._engine
    engine.scheduler.pool = PagePool(pages_for(num_tokens))  # the stub touches no page
    engine.stepper.overlaps = True
    engine.stepper.sampler = Sampler(arguments.sequences, VOCAB_SIZE, torch.device("cpu"))
    logits = torch.randn(arguments.sequences, VOCAB_SIZE)
    logits[:, :4] = -100  # special tokens, which have no text
    engine.runner.stage.run = lambda batch, *_: logits[: len(batch)]

    for name, sampling in SAMPLINGS.items():
        seconds = sorted(step_seconds(model, sampling, arguments))
        median = statistics.median(seconds) * 1000
        slow = seconds[len(seconds) * 9 // 10] * 1000
        print(f"{name}: {median:.2f} ms a step, and {slow:.2f} at the 90th percentile")


if __name__ == "__main__":
    main()
