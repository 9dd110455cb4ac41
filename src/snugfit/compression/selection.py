"""Which layers a recipe's targets and ignore lists mean."""

import logging
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import cached_property

from snugfit.architectures.meta_model import MetaModel
from snugfit.compression.recipe import Selection, kind_of
from snugfit.formats.layouts.compressed_tensors import matches
from snugfit.formats.layouts.names import aliases
from snugfit.utils.errors import InputError

log = logging.getLogger(__name__)


class Selector:
    """A pattern may use a layer's module name or its stored one, and selects all that lies inside what it names."""

    def __init__(self, meta_model: MetaModel) -> None:
        self.meta_model = meta_model
        self.modules = dict(meta_model.model.named_modules())
        self._hits: dict[str, set[str]] = {}

    def select(self, selection: Selection, among: Collection[str]) -> list[str]:
        wanted, ignored = (self.matching(patterns) for patterns in (selection.targets, selection.ignore))
        return [name for name in among if name in wanted and name not in ignored]

    def matching(self, patterns: Collection[str]) -> set[str]:
        return set().union(*map(self._matching, patterns))

    def assign(self, selections: Sequence[Selection], among: Collection[str]) -> list[list[str]]:
        """Each layer goes to one. As in llm-compressor, a name comes before a pattern, and that before a class."""
        owners: dict[str, int] = {}
        for kind in ("name", "pattern", "class"):
            for place, selection in enumerate(selections):
                targets = tuple(target for target in selection.targets if kind_of(target) == kind)
                owners = dict.fromkeys(self.select(replace(selection, targets=targets), among), place) | owners
        return [[name for name in among if owners.get(name) == place] for place in range(len(selections))]

    def _matching(self, pattern: str) -> set[str]:
        if pattern not in self._hits:
            self._hits[pattern] = {inner for name in self._named_by(pattern) for inner in self._inside(name)}
            if not self._hits[pattern] and pattern != "lm_head":
                log.warning("The pattern %s matches no layer.", pattern)
        return self._hits[pattern]

    def _named_by(self, pattern: str) -> list[str]:
        if kind_of(pattern) == "class":
            return [name for name, module in self.modules.items() if type(module).__name__ == pattern]
        if "." in pattern and pattern in self._by_alias:  # saved recipes list thousands of these
            return [self._by_alias[pattern]]
        if not pattern.startswith("re:"):
            return [name for alias, name in self._by_alias.items() if fnmatchcase(f".{alias}.", f"*.{pattern}.*")]
        try:
            return [name for alias, name in self._by_alias.items() if matches(pattern, alias)]
        except re.error as error:
            raise InputError(f"{pattern} is not a valid pattern: {error}.") from None

    def _inside(self, name: str) -> Iterator[str]:
        return (inner for inner, _ in self.modules[name].named_modules(prefix=name))

    @cached_property
    def _by_alias(self) -> dict[str, str]:
        meta_model = self.meta_model
        names: dict[str, str] = {}
        for name in self.modules:
            entry = meta_model.entries.get(f"{name}.weight")
            if entry and name != meta_model.head_name:  # a tied one is stored as the embedding
                names |= dict.fromkeys(aliases(entry.stem, meta_model.model.config.model_type), name)
        return names | {name: name for name in self.modules}
