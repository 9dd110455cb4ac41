"""Compares snugfit with transformers on a tiny model of every causal and image-text type.

    python benchmarks/models.py FOLDER [TYPE...] [--jobs N] [--steps STEP...]
    python benchmarks/models.py FOLDER --table

FOLDER keeps each model, its reference and its results, so a model is made once. Only text is compared.

plan          `snugfit.plan` works.
prefill       Float32 logits are transformers'.
decode        Each prompt alone gives transformers' greedy tokens, past every window.
batch         So do both prompts at once.
calibration   Calibrated W8A16 passes, verification finds transformers' perplexity, and the result runs.

A type is whole, refused, crashed or wrong, by its worst step. One that transformers itself cannot build here, or run
on text alone, is unavailable and is counted apart. The exit status is 1 if any type crashed or is wrong.
"""

import argparse
import json
import multiprocessing
import os
import re
import sys
import time
import traceback
from collections import Counter, defaultdict
from importlib import import_module
from multiprocessing.connection import wait
from pathlib import Path

os.environ["HF_HUB_OFFLINE"] = "1"  # some default configs would download a backbone

import torch
import transformers

import snugfit
from model_checks import STEPS, check
from tiny_configs import MODEL_TYPES
from tiny_models import make

WORST_FIRST = ("wrong", "crashed", "refused", "whole")


def read_json(path):
    return json.loads(path.read_text()) if path.exists() else {}


def failure(message):
    return {"result": "crashed", "message": message}


def run_child(work, model_type, sender, log):
    torch.set_num_threads(1)  # a thread pool does not survive a fork
    with log.open("w") as file:
        os.dup2(file.fileno(), sys.stderr.fileno())
    try:
        sender.send(work(model_type))
    except Exception as error:
        sender.send(failure(f"{type(error).__name__}: {error}") | {"traceback": traceback.format_exc()})


def in_forks(work, model_types, options):
    """Yields each type with its result. A fork starts at once, and may hang or die alone."""
    waiting = list(model_types)
    running = {}
    while waiting or running:
        while waiting and len(running) < options.jobs:
            model_type = waiting.pop(0)
            receiver, sender = multiprocessing.Pipe(duplex=False)
            arguments = (work, model_type, sender, options.folder / f"{model_type}.log")
            process = multiprocessing.get_context("fork").Process(target=run_child, args=arguments)
            process.start()
            sender.close()
            running[receiver] = (model_type, process, time.monotonic() + options.timeout)
        ready = wait(list(running), timeout=1)
        for receiver, (model_type, process, deadline) in list(running.items()):
            if receiver not in ready and time.monotonic() < deadline:
                continue
            try:
                result = receiver.recv() if receiver in ready else failure(f"No result in {options.timeout} s.")
            except EOFError:
                result = failure("The process died.")
            process.kill()
            process.join()
            del running[receiver]
            yield model_type, result


def first_sentence(message):
    return " ".join(message.split()).split(". ")[0]


def make_models(model_types, options):
    folder = options.folder
    missing = [name for name in model_types if options.remake or not (folder / f"{name}.made.json").exists()]
    for name in missing:  # so that a run which is stopped leaves no half-made model
        (folder / f"{name}.made.json").unlink(missing_ok=True)
    for model_type, notes in in_forks(lambda name: make(name, folder / name), missing, options):
        (folder / f"{model_type}.made.json").write_text(json.dumps(notes, indent=1))
        (folder / f"{model_type}.result.json").unlink(missing_ok=True)
        state = f"unavailable: {first_sentence(notes['message'])}" if "message" in notes else "made"
        print(f"{model_type:28} {state}", flush=True)


def is_available(folder, model_type):
    return "parameters" in read_json(folder / f"{model_type}.made.json")


def compare_models(model_types, options):
    # These are imported once, and not in each fork.
    for name in ("load", "compress", "verify") if "calibration" in options.steps else ("load",):
        getattr(snugfit, name)
    folder = options.folder
    available = [name for name in model_types if is_available(folder, name)]
    for model_type, outcomes in in_forks(lambda name: check(folder / name, options.steps), available, options):
        if "result" in outcomes:  # the fork itself failed
            outcomes = dict.fromkeys(options.steps, outcomes)
        path = folder / f"{model_type}.result.json"
        path.write_text(json.dumps(read_json(path) | outcomes, indent=1))
        results = " ".join(f"{outcome['result']:7}" for outcome in outcomes.values())
        reason = first_sentence(worst(outcomes).get("message", ""))
        if reason and read_json(folder / f"{model_type}.made.json").get("cache_agrees") is False:
            reason += " (transformers' own `generate` differs from the reference.)"
        print(f"{model_type:28} {results} {reason}".rstrip(), flush=True)


def worst(outcomes):
    return min(outcomes.values(), key=lambda outcome: WORST_FIRST.index(outcome["result"]))


def path_of(plan):
    """Sorts a model by its slowest path. The plan is for quantized weights, which the fused path needs."""
    for sentence in plan.get("slow_paths", []):
        if sentence.startswith("The model takes the general path"):
            return "General: " + re.sub(r"`\w+`", "a tensor of its own", sentence.partition(": ")[2])
    paths = [path for path, blocks in plan.get("paths", {}).items() if blocks]
    if "general" in paths:
        return "Packed, with a mixer on the general path."
    return "Packed." if "packed" in paths else "Fused."


def verdict(folder, model_type, steps):
    """The result, and the reason for it. The reason of a whole type is its path."""
    notes = read_json(folder / f"{model_type}.made.json")
    stored = read_json(folder / f"{model_type}.result.json")
    if "message" in notes:
        return "unavailable", first_sentence(notes["message"])
    if not all(step in stored for step in steps):
        return "not compared", ""
    outcome = worst({step: stored[step] for step in steps})
    if outcome["result"] == "whole":
        return "whole", path_of(stored.get("plan", {}))
    # Without the model's own names, types that fail for one reason share a row.
    reason = re.sub(rf"\S*/{re.escape(model_type)}\b(?!-)", "MODEL", first_sentence(outcome["message"]))
    reason = re.sub(r"^MODEL(/config.json)?:? ", "", reason)
    return outcome["result"], re.sub(rf"\b{re.escape(model_type)}\b", "TYPE", reason)


def table(verdicts):
    groups = defaultdict(list)
    for model_type, key in verdicts.items():
        groups[key].append(model_type)
    order = [*reversed(WORST_FIRST), "unavailable", "not compared"]
    lines = ["| Result | Path or reason | Types |", "| --- | --- | --- |"]
    for result, reason in sorted(groups, key=lambda key: (order.index(key[0]), -len(groups[key]))):
        names = ", ".join(f"`{name}`" for name in groups[result, reason])
        lines.append(f"| {result} | {reason.replace('|', '/')} | {names} |")
    return "\n".join(lines)


def summary(counts):
    compared = sum(counts[result] for result in WORST_FIRST)
    share = counts["whole"] / max(compared, 1)
    others = ", ".join(f"{counts[result]} {result}" for result in ("refused", "crashed", "wrong"))
    apart = f"{counts['unavailable']} unavailable in transformers {transformers.__version__}"
    line = f"{counts['whole']} of {compared} whole ({share:.1%}), {others}. Counted apart: {apart}"
    return f"{line}, {counts['not compared']} not compared." if counts["not compared"] else f"{line}."


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("types", nargs="*", help="model types; all by default")
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=STEPS)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--timeout", type=int, default=120, help="seconds for one type")
    parser.add_argument("--remake", action="store_true", help="make the models again")
    parser.add_argument("--make-only", action="store_true", help="make the models, and compare nothing")
    parser.add_argument("--table", action="store_true", help="print the stored results as Markdown, and run nothing")
    options = parser.parse_intermixed_args()
    if unknown := set(options.types) - set(MODEL_TYPES):
        parser.error(f"transformers has no causal or image-text type {min(unknown)}")
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")
    return options


def main():
    options = parse_arguments()
    model_types = options.types or MODEL_TYPES
    if not options.table:
        options.folder.mkdir(parents=True, exist_ok=True)
        torch.set_num_threads(1)
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        for module in ("modeling_utils", "modeling_layers", "processing_utils", "models.auto.tokenization_auto"):
            import_module(f"transformers.{module}")  # once, and not in each fork
        make_models(model_types, options)
        if not options.make_only:
            compare_models(model_types, options)
    verdicts = {name: verdict(options.folder, name, options.steps) for name in model_types}
    counts = Counter(result for result, _ in verdicts.values())
    if options.table:
        print(table(verdicts), end="\n\n")
    if options.make_only:
        print(f"{len(model_types) - counts['unavailable']} of {len(model_types)} types are made.")
        return 0
    print(summary(counts))
    return 1 if counts["wrong"] or counts["crashed"] else 0


if __name__ == "__main__":
    sys.exit(main())
