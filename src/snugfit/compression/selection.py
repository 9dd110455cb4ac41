"""Which layers a recipe's targets and ignore lists mean."""

import logging
import re
from collections.abc import Collection, Iterator
from fnmatch import fnmatchcase

from snugfit.compression.recipe import Selection
from snugfit.errors import InputError
from snugfit.layouts.compressed_tensors import matches
from snugfit.layouts.names import aliases
from snugfit.model.skeleton import Skeleton

log = logging.getLogger(__name__)


class Selector:
    """A pattern may use a layer's module name or its stored one, and selects all that lies inside what it names."""

    def __init__(self, skeleton: Skeleton) -> None:
        self.skeleton = skeleton
        self.classes = {name: type(module).__name__ for name, module in skeleton.model.named_modules()}
        self._hits: dict[str, set[str]] = {}

    def select(self, selection: Selection, among: Collection[str]) -> list[str]:
        wanted, ignored = (self.matching(patterns) for patterns in (selection.targets, selection.ignore))
        return [name for name in among if name in wanted and name not in ignored]

    def matching(self, patterns: Collection[str]) -> set[str]:
        return set().union(*map(self._matching, patterns))

    def is_class(self, pattern: str) -> bool:
        return pattern in self.classes.values()

    def _matching(self, pattern: str) -> set[str]:
        if pattern not in self._hits:
            hits = self._hits[pattern] = set()
            for name, kind in self.classes.items():  # parents come first
                if name.rpartition(".")[0] in hits or kind == pattern or self._names(pattern, name):
                    hits.add(name)
            if not hits and pattern != "lm_head":
                log.warning("The pattern %s matches no layer.", pattern)
        return self._hits[pattern]

    def _names(self, pattern: str, name: str) -> bool:
        if pattern.isidentifier() and pattern[0].isupper():  # a class
            return False
        if not pattern.startswith("re:"):
            return any(fnmatchcase(f".{alias}.", f"*.{pattern}.*") for alias in self._aliases(name))
        try:
            return any(matches(pattern, alias) for alias in self._aliases(name))
        except re.error as error:
            raise InputError(f"{pattern} is not a valid pattern: {error}.") from None

    def _aliases(self, name: str) -> Iterator[str]:
        yield name
        entry = self.skeleton.entries.get(f"{name}.weight")
        if entry and name != self.skeleton.head_name:  # a tied one is stored as the embedding
            yield from aliases(entry.stem, self.skeleton.model.config.model_type)
