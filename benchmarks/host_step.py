"""The host's own work for one decode step, which a GPU hides only if it is shorter than the step.

The model is a stub, and its vocabulary is tiny, so that what a GPU would compute takes next to no time. What is left is
scheduling, the inputs' arrays, launching the sampler and taking its results, and with --text detokenizing as the server does.
"""

import argparse
import random
import statistics
import time

import torch

import snugfit
from snugfit.engine.answering import Answering
from snugfit.engine.sampling_params import SamplingParams
from snugfit.engine.sequence import Sequence
from snugfit.server.generation import Generation

SAMPLINGS = {
    "greedy": SamplingParams(),
    "top-p": SamplingParams(0.8, top_p=0.95),
    "top-k, top-p and penalties": SamplingParams(0.8, top_p=0.95, top_k=20, presence_penalty=1.0),
}


def step_seconds(model, sampling, arguments):
    engine = model._engine
    rng = random.Random(0)
    tokens = range(4, engine.runner.vocab_size)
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
    engine.scheduler.pool = type(engine.scheduler.pool)(num_tokens)  # the stub touches no page
    engine.stepper.overlaps = True
    logits = torch.randn(arguments.sequences, engine.runner.vocab_size)
    engine.runner.stage.run = lambda batch, *_: logits[: len(batch)]

    for name, sampling in SAMPLINGS.items():
        seconds = sorted(step_seconds(model, sampling, arguments))
        median = statistics.median(seconds) * 1000
        slow = seconds[len(seconds) * 9 // 10] * 1000
        print(f"{name}: {median:.2f} ms a step, and {slow:.2f} at the 90th percentile")


if __name__ == "__main__":
    main()
