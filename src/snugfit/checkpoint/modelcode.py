"""Finds a model's remote code: the Python files that its configs name, and what they import. Nothing is run."""

import ast
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from snugfit.checkpoint.jsonfile import read_json
from snugfit.utils.errors import InputError

_CUSTOM_GENERATE = Path("custom_generate/generate.py")  # transformers looks for it by name


def code_files(folder: Path, configs: Iterable[Path]) -> list[Path]:
    """The code, and the vocabulary files that a tokenizer's code names. All paths are relative to the folder."""
    pending = [_CUSTOM_GENERATE]
    for config in configs:
        if (folder / config).is_file():
            pending += map(_module_of, _class_references(read_json(folder / config)))
    found: set[Path] = set()
    while pending:
        path = pending.pop()
        if path in found or path.is_absolute() or ".." in path.parts or not (folder / path).is_file():
            continue
        found.add(path)
        if path.suffix == ".py":
            tree = _parse(folder / path)
            pending += _relative_imports(tree, path)
            pending += _vocabulary_files(tree)
    return sorted(found)


def _class_references(config: dict[str, Any]) -> Iterator[str]:
    for key, value in config.items():
        if key in ("auto_map", "custom_pipelines"):
            yield from _strings(value)
        elif isinstance(value, dict):
            yield from _class_references(value)


def _strings(value: Any) -> Iterator[str]:
    """A tokenizer's entry is a pair, of a slow class and a fast one, either of which may be null."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from _strings(list(value.values()))
    elif isinstance(value, list):
        for item in value:
            yield from _strings(item)


def _module_of(reference: str) -> Path:
    """A reference is [repository--]module.Class."""
    module = reference.rpartition("--")[2].rpartition(".")[0]
    return Path(module.replace(".", "/") + ".py")


def _parse(path: Path) -> ast.Module:
    try:
        return ast.parse(path.read_bytes())
    except (SyntaxError, ValueError, RecursionError) as error:
        raise InputError(f"{path} is the model's code, and is not valid Python: {error}.") from None


def _relative_imports(tree: ast.Module, path: Path) -> Iterator[Path]:
    """Every file that a relative import may refer to. transformers follows no other imports in a model's folder."""
    for node in ast.walk(tree):
        if not isinstance(node, ast.ImportFrom) or not 0 < node.level <= len(path.parents):
            continue
        package = path.parents[node.level - 1]
        module_names = node.module.split(".") if node.module else []
        for alias in node.names:
            module = package
            for name in [*module_names, alias.name]:
                yield module / "__init__.py"
                yield module / f"{name}.py"
                module /= name
            yield module / "__init__.py"


def _vocabulary_files(tree: ast.Module) -> Iterator[Path]:
    for node in ast.walk(tree):
        if not isinstance(node, ast.Assign | ast.AnnAssign) or not isinstance(node.value, ast.Dict):
            continue
        target = node.targets[0] if isinstance(node, ast.Assign) else node.target
        if ast.unparse(target).lower().endswith("vocab_files_names"):
            for name in node.value.values:
                if isinstance(name, ast.Constant):
                    yield Path(str(name.value))
