"""Tests the rules of engines.toml against a checkpoint's facts."""

import tomllib
from pathlib import Path
from typing import Any

from snugfit.conversion.compatibility.facts import Facts
from snugfit.utils.errors import InputError

ENGINES: dict[str, Any] = tomllib.loads(Path(__file__).with_name("engines.toml").read_text())

Rule = dict[str, Any]


def engine_named(name: str) -> str:
    known = {engine.replace(".", ""): engine for engine in ENGINES}
    key = "".join(filter(str.isalnum, name.lower()))
    if key not in known:
        raise InputError(f"--for {name} is not known. Choose {', '.join(ENGINES)}.")
    return known[key]


def broken_rules(engine: str, facts: Facts) -> list[Rule]:
    return [rule for rule in ENGINES[engine]["rules"] if _applies(rule, facts)]


def conditions(engine: str, facts: Facts) -> list[str]:
    """What the engine needs to load a checkpoint that breaks no rule."""
    return [rule["text"] for rule in ENGINES[engine].get("conditions", []) if _applies(rule, facts)]


def gguf_verdict(engine: str, facts: Facts, num_files: int) -> tuple[list[str], list[str]]:
    """Why the engine does not load a GGUF file, and what it needs if it does."""
    support = ENGINES[engine].get("gguf")
    if support is None:  # the format is its own
        return [], []
    if num_files == 1 and facts.model["model_type"] in support.get("model_types", ()):
        return [], [support["condition"]]
    return [support["reason"]], []


def _applies(rule: Rule, facts: Facts) -> bool:
    """The model alone, or one layer, must match the whole rule. Facts of different layers are never combined."""
    if "faults" in rule and not facts.faults.intersection(rule["faults"]):
        return False
    if _matches(rule, facts.model):
        return True
    return any(_matches(rule, facts.model | vars(layer)) for layer in facts.layers)


def _matches(rule: Rule, known: dict[str, Any]) -> bool:
    for key, values in rule.get("when", {}).items():
        if key not in known or known[key] not in values:
            return False
    if "only" not in rule:
        return True
    return any(key in known and known[key] not in allowed for key, allowed in rule["only"].items())
