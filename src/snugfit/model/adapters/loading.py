"""Loads a rank's shard of each adapter's tensors, and puts them beside the layers that they change."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn

from snugfit.architectures.adapters.changes import Change, read_values
from snugfit.architectures.adapters.unmerged import UnmergedAdapter, require_no_bias
from snugfit.architectures.adapters.values import ChangedParameter
from snugfit.architectures.meta_model import MetaModel
from snugfit.checkpoint.header import StoredTensor
from snugfit.model.adapters.layers import AdaptedLinear, AdaptedTable, LayerChange, LowRankStack
from snugfit.model.adapters.selection import ActiveAdapters
from snugfit.model.lazy import look_up_on_disk
from snugfit.planner.sharding import Shard
from snugfit.utils.errors import InputError

_LookUp = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class AdapterLoader:
    """Each method gives back what it was given, if no adapter changes that."""

    meta_model: MetaModel
    device: torch.device
    dtype: torch.dtype
    active: ActiveAdapters

    def linear(self, module: str, layer: nn.Module, bias: Tensor | None, shard: Shard | None = None) -> nn.Module:
        """`layer` computes the shard, and `bias` is that of the whole."""
        if not self._adapters_of(f"{module}.weight", f"{module}.bias"):
            return layer
        shard = shard or Shard(*map(range, self.meta_model.entries[f"{module}.weight"].shape))
        shard_bias = None if bias is None or shard.columns.start else bias[shard.rows.start : shard.rows.stop]
        return AdaptedLinear(layer, shard_bias, self._layer_changes(module, bias, shard), self.active)

    def absorbed(self, module: str, shard: Shard) -> LowRankStack | None:
        """For MLA's kv_b_proj, which attention takes apart."""
        changes = self._layer_changes(module, None, shard)
        for change in changes.values():
            if change.weight is not None or change.gain is not None or change.shift is not None:
                raise InputError(f"Only plain LoRA can be applied to {module} as it runs. Merge it: `snugfit convert`.")
        return LowRankStack(changes, self.active) if changes else None

    def table(self, module: str, look_up: _LookUp) -> _LookUp:
        name = f"{module}.weight"
        changes = {}
        saved: dict[int, _LookUp] = {}
        for adapter in self._adapters_of(name):
            change = adapter.changes[name]
            if change.saved:
                saved[adapter.slot] = partial(_look_up_saved, change.saved)
            changes[adapter.slot] = LayerChange()
            if change.low_rank or change.token_rows:
                by_token, by_column = self._factors(name, change)
                changes[adapter.slot] = LayerChange(
                    down=self._loaded(by_token.T, adapter, name), up=self._loaded(by_column, adapter, name)
                )
        return AdaptedTable(look_up, LowRankStack(changes, self.active), saved) if changes else look_up

    def add_swaps(self, root: nn.Module, prefix: str) -> None:
        """For the loaded tensors of `root`, which the model calls `prefix`, that adapters have other values of."""
        adapters = [adapter for adapter in self.meta_model.adapters if adapter.swapped]
        if not adapters:
            return
        for name, tensor in [*root.named_parameters(remove_duplicate=False), *root.named_buffers()]:
            by_slot = {}
            for adapter in adapters:
                if prefix + name in adapter.swapped and not tensor.is_meta:
                    by_slot[adapter.slot] = self._swapped_tensor(adapter, prefix + name, like=tensor)
            if by_slot:
                module, _, attribute = name.rpartition(".")
                self.active.add_swap(root.get_submodule(module), attribute, by_slot)

    def _swapped_tensor(self, adapter: UnmergedAdapter, name: str, like: Tensor) -> Tensor:
        require_no_bias(name, adapter.changes[name])
        values = ChangedParameter(self.meta_model, name, adapter.changes[name]).merged()
        values = replace(self, dtype=like.dtype)._loaded(values, adapter, name)
        return nn.Parameter(values, requires_grad=False) if isinstance(like, nn.Parameter) else values

    def _adapters_of(self, *names: str) -> list[UnmergedAdapter]:
        return [adapter for adapter in self.meta_model.adapters if any(name in adapter.changes for name in names)]

    def _layer_changes(self, module: str, bias: Tensor | None, shard: Shard) -> dict[int, LayerChange]:
        adapters = self._adapters_of(f"{module}.weight", f"{module}.bias")
        return {adapter.slot: self._layer_change(adapter, module, bias, shard) for adapter in adapters}

    def _layer_change(self, adapter: UnmergedAdapter, module: str, bias: Tensor | None, shard: Shard) -> LayerChange:
        name = f"{module}.weight"
        change = adapter.changes.get(name, Change())
        rows = slice(shard.rows.start, shard.rows.stop)
        columns = slice(shard.columns.start, shard.columns.stop)
        load = partial(self._loaded, adapter=adapter, name=name)
        result = LayerChange()
        if change.saved:
            result.weight = load(change.saved_values()[rows, columns])
        if change.low_rank or change.token_rows:
            up, down = self._factors(name, change)
            result.down = load(down[:, columns])
            result.up = load(up[rows].T)
        gains = ChangedParameter(self.meta_model, name, change).gains
        if gains is not None:
            result.gain = load(gains[rows])
        shift = _shift(change, adapter.changes.get(f"{module}.bias"), bias, gains)
        if shift is not None and not shard.columns.start:  # the ranks' outputs are summed
            result.shift = load(shift[rows])
        return result

    def _factors(self, name: str, change: Change) -> tuple[Tensor, Tensor]:
        """New rows for some tokens are a change of low rank too."""
        pairs = [change.low_rank.read()] if change.low_rank else []
        if change.token_rows:
            entry = self.meta_model.entries[name]
            tokens = torch.tensor(change.token_rows.tokens, device="cpu")
            if change.saved:
                former = _look_up_saved(change.saved, tokens)
            else:
                former = look_up_on_disk(self.meta_model.checkpoint, entry, tokens)
            is_token = torch.arange(entry.shape[0], device="cpu")[:, None] == tokens
            pairs.append((is_token.float(), read_values(change.token_rows.values).float() - former))
        return torch.cat([up for up, _ in pairs], 1), torch.cat([down for _, down in pairs])

    def _loaded(self, values: Tensor, adapter: UnmergedAdapter, name: str) -> Tensor:
        """A NaN in one adapter would reach the tokens of all that are stacked with it."""
        values = values.to(self.dtype, memory_format=torch.contiguous_format, copy=True)
        if not values.isfinite().all():
            owner = f"The adapter {adapter.name}".rstrip()
            raise InputError(f"{owner} has NaN or infinity for {name}, in {str(self.dtype).removeprefix('torch.')}.")
        return values.to(self.device)


def _shift(change: Change, bias_change: Change | None, bias: Tensor | None, gains: Tensor | None) -> Tensor | None:
    """What makes the bias the adapter's, after the layer has added the base's and DoRA has multiplied that."""
    terms = []
    if change.low_rank and change.low_rank.read_bias:
        terms.append(change.low_rank.read_bias())
    if bias is not None:
        former = bias.to("cpu", torch.float32)
        if bias_change:
            terms.append(bias_change.saved_values().float() - former)
        if gains is not None:
            terms.append(former * (1 - gains))
    return torch.stack(terms).sum(0) if terms else None


def _look_up_saved(table: StoredTensor, ids: Tensor) -> Tensor:
    """It is read from the adapter's file, and so takes no memory."""
    tokens, inverse = ids.cpu().clamp(max=table.shape[0] - 1).unique(return_inverse=True)
    return torch.cat([read_values(table, range(token, token + 1)) for token in tokens.tolist()])[inverse].float()
