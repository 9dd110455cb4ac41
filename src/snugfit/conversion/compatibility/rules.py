"""Applies engines.toml."""

import tomllib
from pathlib import Path
from typing import Any

from snugfit.conversion.compatibility.facts import Facts
from snugfit.utils.errors import InputError

ENGINES: dict[str, Any] = tomllib.loads(Path(__file__).with_name("engines.toml").read_text())

Rule = dict[str, Any]


def engine_named(name: str) -> str:
    known = {engine.replace(".", ""): engine for engine in ENGINES}
    if (key := "".join(filter(str.isalnum, name.lower()))) not in known:
        raise InputError(f"--for {name} is not known. Choose {', '.join(ENGINES)}.")
    return known[key]


def broken_rules(engine: str, facts: Facts) -> list[Rule]:
    return [rule for rule in ENGINES[engine]["rules"] if _applies(rule, facts)]


def conditions(engine: str, facts: Facts) -> list[str]:
    """What the engine needs to load a checkpoint that breaks no rule."""
    return [rule["text"] for rule in ENGINES[engine].get("conditions", []) if _applies(rule, facts)]


def _applies(rule: Rule, facts: Facts) -> bool:
    """One layer must meet the whole rule: what holds of an expert says nothing of the attention beside it."""
    if "faults" in rule and not facts.faults.intersection(rule["faults"]):
        return False
    return any(_holds(rule, facts.model | layer) for layer in [{}, *map(vars, facts.layers)])


def _holds(rule: Rule, known: dict[str, Any]) -> bool:
    if not all(key in known and known[key] in values for key, values in rule.get("when", {}).items()):
        return False
    return "only" not in rule or any(key in known and known[key] not in values for key, values in rule["only"].items())
