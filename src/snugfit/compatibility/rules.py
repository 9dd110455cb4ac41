"""Applies engines.toml."""

import tomllib
from pathlib import Path
from typing import Any

from snugfit.compatibility.facts import Facts
from snugfit.errors import InputError

ENGINES: dict[str, Any] = tomllib.loads(Path(__file__).with_name("engines.toml").read_text())


def engine_named(name: str) -> str:
    known = {engine.replace(".", ""): engine for engine in ENGINES}
    if (key := "".join(filter(str.isalnum, name.lower()))) not in known:
        raise InputError(f"--for {name} is not known. Choose {', '.join(ENGINES)}.")
    return known[key]


def broken_rules(engine: str, facts: Facts) -> list[dict[str, Any]]:
    def applies(rule: dict[str, Any]) -> bool:
        when, only = rule.get("when", {}), rule.get("only")
        return all(facts[key] & set(values) for key, values in when.items()) and (
            only is None or any(facts[key] - set(values) for key, values in only.items())
        )

    return [rule for rule in ENGINES[engine]["rules"] if applies(rule)]
