"""Which layers a recipe's targets and ignore lists mean."""

import logging
import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import cached_property

from snugfit.architectures.meta_model import MetaModel
from snugfit.compression.recipe import Selection, kind_of
from snugfit.conversion.compatibility.published_names import published_name
from snugfit.formats.layouts.compressed_tensors import matches
from snugfit.formats.layouts.names import usual_names
from snugfit.utils.errors import InputError

log = logging.getLogger(__name__)


class Selector:
    """A pattern may use a layer's module name or its stored one, and selects all that lies inside what it names."""

    def __init__(self, meta_model: MetaModel) -> None:
        self.meta_model = meta_model
        self.modules = dict(meta_model.model.named_modules())
        self._matches_by_pattern: dict[str, set[str]] = {}

    def select(self, selection: Selection, among: Collection[str]) -> list[str]:
        targeted = self.matching(selection.targets)
        ignored = self.matching(selection.ignore)
        return [name for name in among if name in targeted and name not in ignored]

    def matching(self, patterns: Collection[str]) -> set[str]:
        names: set[str] = set()
        for pattern in patterns:
            if pattern not in self._matches_by_pattern:
                self._matches_by_pattern[pattern] = self._match(pattern)
            names |= self._matches_by_pattern[pattern]
        return names

    def assign(self, selections: Sequence[Selection], among: Collection[str]) -> list[list[str]]:
        """The layers of each selection, with no layer in two.

        As in llm-compressor, a name takes precedence over a pattern, and a pattern over a class.
        """
        selection_of: dict[str, int] = {}
        for kind in ("name", "pattern", "class"):
            for index, selection in enumerate(selections):
                targets = tuple(target for target in selection.targets if kind_of(target) == kind)
                for name in self.select(replace(selection, targets=targets), among):
                    selection_of.setdefault(name, index)

        assigned: list[list[str]] = [[] for _ in selections]
        for name in among:
            if name in selection_of:
                assigned[selection_of[name]].append(name)
        return assigned

    def _match(self, pattern: str) -> set[str]:
        """The modules that the pattern names, and all their submodules."""
        names = set()
        for name in self._named_by(pattern):
            for submodule_name, _ in self.modules[name].named_modules(prefix=name):
                names.add(submodule_name)
        if not names and pattern != "lm_head":
            log.warning("The pattern %s matches no layer.", pattern)
        return names

    def _named_by(self, pattern: str) -> list[str]:
        if kind_of(pattern) == "class":
            return [name for name, module in self.modules.items() if pattern in _class_names(module)]
        if "." in pattern and pattern in self._by_alias:  # a shortcut, since saved recipes list thousands of names
            return [self._by_alias[pattern]]
        if not pattern.startswith("re:"):
            return [name for alias, name in self._by_alias.items() if fnmatchcase(f".{alias}.", f"*.{pattern}.*")]
        try:
            return [name for alias, name in self._by_alias.items() if matches(pattern, alias)]
        except re.error as error:
            raise InputError(f"{pattern} is not a valid pattern: {error}.") from None

    @cached_property
    def _by_alias(self) -> dict[str, str]:
        """Each module's name, by that name and by every name that a checkpoint may store it under."""
        meta_model = self.meta_model
        names: dict[str, str] = {}
        for name in self.modules:
            entry = meta_model.entries.get(f"{name}.weight")
            if entry and name != meta_model.head_name:  # a tied head is stored as the embedding
                published = published_name(entry.stem, meta_model.checkpoint.config)
                for alias in {entry.stem} | usual_names(published):
                    names[alias] = name
        return names | {name: name for name in self.modules}


def _class_names(module: object) -> list[str]:
    """A target names a class and its subclasses, as in compressed-tensors."""
    return [kind.__name__ for kind in type(module).__mro__]
