"""Matches each of an adapter's tensors with a parameter of the base, from the headers. None is left over."""

from collections import defaultdict
from collections.abc import Callable
from functools import lru_cache, partial
from typing import TYPE_CHECKING

from torch import Tensor

from snugfit.architectures.adapters import names
from snugfit.architectures.adapters.changes import Change, LowRank, TokenRows, read_values
from snugfit.architectures.adapters.names import TensorName, has_ending, target_of
from snugfit.architectures.adapters.smoothed import check_not_smoothed
from snugfit.architectures.stacks import Stack
from snugfit.checkpoint.adapters.adapter import Adapter
from snugfit.checkpoint.header import FLOAT_DTYPES, StoredTensor
from snugfit.utils.errors import InputError

if TYPE_CHECKING:
    from snugfit.architectures.meta_model import MetaModel

_Factors = dict[str, StoredTensor]  # a module's tensors, by their roles


def changes_of(adapter: Adapter, base: "MetaModel") -> dict[str, Change]:
    """By the names of the base's parameters. Tied parameters each have their own."""
    check_not_smoothed(adapter, base)
    return _Matcher(adapter, base).match()


def is_head_tied(base: "MetaModel") -> bool:
    head = f"{base.head_name}.weight"
    is_stored_once = base.entries[head] is base.entries[f"{base.embedding_name}.weight"]
    return is_stored_once or head in base.model.all_tied_weights_keys


class _Matcher:
    def __init__(self, adapter: Adapter, base: "MetaModel") -> None:
        self.adapter = adapter
        self.config = adapter.config
        self.base = base
        self.embedding = f"{base.embedding_name}.weight"
        self.head = f"{base.head_name}.weight"
        self.changes: dict[str, Change] = defaultdict(Change)
        self.copied: set[str] = set()  # by modules_to_save, which ends a parameter's ties
        # The experts of a stack share their tensors, and a matrix is merged a few rows at a time.
        self.read = lru_cache(maxsize=4)(lambda name: read_values(adapter.tensors[name]).float())
        self.name_of = {id(tensor): name for name, tensor in adapter.tensors.items()}

    def match(self) -> dict[str, Change]:
        modules: dict[tuple[str, int], _Factors] = defaultdict(dict)
        saved: dict[TensorName, StoredTensor] = {}
        for stored_name, tensor in self.adapter.tensors.items():
            name = TensorName.parse(stored_name)
            if name.role is None:
                saved[name] = tensor
            elif tensor.dtype not in FLOAT_DTYPES:
                raise self._error(tensor, f"is stored as {tensor.dtype}")
            else:
                modules[name.path, len(name.wrappers)][name.role] = tensor

        self._add_saved(saved)
        for (module, depth), factors in modules.items():
            if names.TOKEN_ROWS in factors:
                self._add_token_rows(module, factors.pop(names.TOKEN_ROWS))
            if factors:
                self._add_low_rank(module, depth, factors)
        self._share_token_rows()
        return {name: change for name, change in self.changes.items() if change}

    def _add_saved(self, saved: dict[TensorName, StoredTensor]) -> None:
        """PEFT saves the base's own parameters too, such as a resized embedding. A copy goes before them."""
        own: dict[str, StoredTensor] = {}
        copies: dict[str, StoredTensor] = {}
        for name, tensor in saved.items():
            parameter = self._parameter(name.path, tensor)
            modules = name.path.split(".")
            parents = [".".join(modules[:end]) for end in range(1, len(modules))]
            is_listed = any(parent.endswith(tuple(self.config.modules_to_save)) for parent in parents)
            is_copy = "modules_to_save" in name.wrappers or (is_listed and not name.wrappers)
            (copies if is_copy else own)[parameter] = tensor
        shared = own.get(self.embedding) or own.get(self.head)
        if shared and is_head_tied(self.base):
            own = {self.embedding: shared, self.head: shared} | own
        self.copied = set(copies)
        for parameter, tensor in (own | copies).items():
            self.changes[parameter].saved = tensor
            self.changes[parameter].is_transposed = parameter in self.base.name_map.transposed
            self._check_saved(parameter, tensor)

        growth = {self._shape(name)[0] - self.base.entries[name].shape[0] for name in (self.embedding, self.head)}
        if len(growth) > 1:
            raise InputError(f"{self.adapter.folder} resizes only one of {self.embedding} and {self.head}.")

    def _check_saved(self, parameter: str, tensor: StoredTensor) -> None:
        shape = self._shape(parameter)
        expected = self.base.entries[parameter].shape
        if parameter in (self.embedding, self.head, f"{self.base.head_name}.bias") and shape and shape[0]:
            expected = (shape[0], *expected[1:])  # the vocabulary may have been resized
        self._check_shape(tensor, shape, expected)
        if tensor.dtype not in FLOAT_DTYPES and self.base.name_map.parameters[parameter].is_floating_point():
            raise self._error(tensor, f"is stored as {tensor.dtype}")

    def _add_token_rows(self, module: str, values: StoredTensor) -> None:
        parameter = self._parameter(f"{module}.weight", values)
        listed = self.config.trainable_tokens
        tokens = next((listed[ending] for ending in listed if module.endswith(ending)), [])
        num_rows, *row_shape = self._shape(parameter)
        if not tokens or len(set(tokens)) < len(tokens) or not all(0 <= token < num_rows for token in tokens):
            raise self._error(values, f"needs trainable_token_indices that are distinct, from 0 to {num_rows - 1}")
        self._check_shape(values, values.shape, (len(tokens), *row_shape))
        self.changes[parameter].token_rows = TokenRows(tokens, values)

    def _share_token_rows(self) -> None:
        """PEFT gives a tied head the embedding's new rows, and stores them once."""
        head = self.changes[self.head]
        if is_head_tied(self.base) and not (head.token_rows or self.head in self.copied):
            head.token_rows = self.changes[self.embedding].token_rows

    def _add_low_rank(self, module: str, depth: int, factors: _Factors) -> None:
        is_table = names.TABLE_DOWN in factors
        pair = (names.TABLE_DOWN, names.TABLE_UP) if is_table else (names.DOWN, names.UP)
        first = next(iter(factors.values()))
        if not all(role in factors and len(factors[role].shape) == 2 for role in pair):
            raise self._error(first, f"needs the two matrices {' and '.join(pair)} beside it")
        down, up = (factors.pop(role) for role in pair)
        stacks = self._targeted_stacks(module)
        if depth < len(stacks) and not is_table:
            self._add_to_experts(*stacks[depth], down, up)
        else:
            parameter = self._parameter(f"{module}.weight", down)
            is_parameter = has_ending(f"{module}.weight", self.config.target_parameters)
            key = f"{module}.weight" if is_parameter else module
            self.changes[parameter].low_rank = self._low_rank(parameter, key, down, up, factors, is_table)
        for unused in factors.values():
            raise self._error(unused, "is not supported on this kind of layer, or without its option in the config")

    def _low_rank(
        self, parameter: str, key: str, down: StoredTensor, up: StoredTensor, others: _Factors, is_table: bool
    ) -> LowRank:
        """Takes what it uses out of `others`."""
        shape = self._shape(parameter)
        if len(shape) != 2:
            raise self._error(down, f"is for {parameter}, which is not a matrix")
        outputs, inputs = shape[::-1] if is_table else shape
        rank = max(1, down.shape[0])
        self._check_shape(down, down.shape, (rank, inputs))
        self._check_shape(up, up.shape, (outputs, rank))
        scale = self.config.scale(key, rank)
        read_up = self._reader(up)
        read_down = self._reader(down)
        if is_table:
            return LowRank(rank, lambda: (read_down().T, scale * read_up().T))

        bias = others.pop(names.UP_BIAS, None)
        magnitude = others.pop(names.MAGNITUDE, None) if self.config.use_dora else None
        if self.config.use_dora and not magnitude:
            raise self._error(down, f"has no {names.MAGNITUDE}, though the config sets use_dora")
        for vector in filter(None, (bias, magnitude)):
            self._check_shape(vector, vector.shape, (outputs,))
        return LowRank(
            rank=rank,
            read=lambda: (read_up(), scale * read_down()),
            read_bias=(lambda: scale * read_values(bias).float()) if bias else None,
            magnitude=magnitude,
        )

    def _targeted_stacks(self, module: str) -> list[tuple[str, Stack]]:
        """PEFT wraps the module once for each of its parameters that is targeted, so the last is outermost."""
        stacks = []
        for parameter in ("down_proj", "up_proj", "gate_up_proj"):
            name = f"{module}.{parameter}"
            if has_ending(name, self.config.target_parameters):
                stack = self.base.name_map.stacks.get(target_of(self.base, name) or "")
                stacks += [(name, stack)] if stack else []
        return stacks

    def _add_to_experts(self, key: str, stack: Stack, down: StoredTensor, up: StoredTensor) -> None:
        num_experts, *shape = stack.shape
        outputs, inputs = shape[::-1] if stack.is_transposed else shape
        rank = max(1, down.shape[0] // num_experts)
        self._check_shape(down, down.shape, (num_experts * rank, inputs))
        self._check_shape(up, up.shape, (outputs, num_experts * rank))
        scale = self.config.scale(key, rank)
        read_up = self._reader(up)
        read_down = self._reader(down)

        def read(expert: int, rows: range) -> tuple[Tensor, Tensor]:
            expert_up = read_up()[rows.start : rows.stop : rows.step, expert::num_experts]
            expert_down = read_down()[expert * rank : (expert + 1) * rank]
            return expert_up, scale * expert_down

        places = [(expert, rows) for expert in range(num_experts) for rows in stack.layer_rows(outputs)]
        for parameter, (expert, rows) in zip(stack.parameters, places, strict=True):
            self.changes[parameter].low_rank = LowRank(rank, partial(read, expert, rows))

    def _reader(self, tensor: StoredTensor) -> Callable[[], Tensor]:
        return partial(self.read, self.name_of[id(tensor)])

    def _parameter(self, name: str, tensor: StoredTensor) -> str:
        parameter = target_of(self.base, name)
        if parameter not in self.base.name_map.parameters:
            raise self._error(tensor, "is for no parameter that the base model has in that form")
        return str(parameter)

    def _shape(self, parameter: str) -> tuple[int, ...]:
        change = self.changes[parameter]
        if not change.saved:
            return self.base.entries[parameter].shape
        return change.saved.shape[::-1] if change.is_transposed else change.saved.shape

    def _check_shape(self, tensor: StoredTensor, shape: tuple[int, ...], expected: tuple[int, ...]) -> None:
        if shape != expected:
            raise self._error(tensor, f"has shape {list(shape)}, and the base model calls for {list(expected)}")

    def _error(self, tensor: StoredTensor, fault: str) -> InputError:
        return InputError(f"{self.adapter.folder}: the adapter's {self.name_of[id(tensor)]:.300} {fault}.")
