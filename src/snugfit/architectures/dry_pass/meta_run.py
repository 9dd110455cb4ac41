"""Runs steps of a model on the meta device as the engine would, and finds the peak of its tensors."""

import copy
from collections import defaultdict
from collections.abc import MutableMapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from snugfit.architectures.attention import EAGER, PACKED, set_handler, use_attention
from snugfit.architectures.dry_pass.live_bytes import LiveBytes, outline
from snugfit.architectures.experts import Experts, experts_in
from snugfit.architectures.linears import linear_names
from snugfit.architectures.meta_model import MetaModel
from snugfit.architectures.mixers import MixerCache, new_cache, run_per_sequence
from snugfit.architectures.spec import MixerSpec
from snugfit.architectures.stubs import BlockList, Stub
from snugfit.architectures.tensors import map_tensors, tensors_in

_AROUND_BLOCKS = ""


class _BlockCall(NamedTuple):
    output: Any
    rises: dict[str, int]  # the peak in each of its modules, above what was alive as it began


class MetaRun:
    """A copy of the model that runs as in the engine. Of blocks that are alike, it copies and runs only the first."""

    def __init__(self, meta_model: MetaModel, dtype: torch.dtype) -> None:
        self.meta_model = meta_model
        self.spec = meta_model.spec
        self.dtype = dtype
        self.counter = LiveBytes()
        self.handed_on = 0  # the most bytes that a block has passed on besides its hidden states
        self._kinds = [_kind_of(block) for block in meta_model.blocks]
        self._num_tokens = 0
        self._blocks: dict[int, nn.Module] = {}
        self._calls: dict[object, _BlockCall] = {}  # of the present step, by kind of block and its arguments
        self._peaks: dict[str, int] = defaultdict(int)  # of the present step
        self._module_peaks: dict[str, int] = defaultdict(int)  # of the block that is running

        source = meta_model.model
        head = source.get_submodule(meta_model.head_name)
        stubs = [Stub(partial(self._run_block, index), block) for index, block in enumerate(meta_model.blocks)]
        memo: dict[int, Any] = {id(meta_model.blocks): BlockList(stubs)}
        memo[id(head)] = Stub(lambda hidden: hidden.new_empty(1, 0, head.out_features), head)
        for module in map(source.get_submodule, self.spec.vision_modules):
            memo[id(module)] = Stub(module.forward, module)
        self.model = self._copy(source, memo)
        self.restart()

    def restart(self) -> None:
        self._cache = new_cache(self.model) if self.spec.general_reason else MixerCache(config=self.model.config)

    def step(self, num_tokens: int) -> dict[str, int]:
        """The peak in each module of a block, above what was alive before the step."""
        self._num_tokens = num_tokens
        self._calls.clear()
        self._peaks.clear()
        live_at_start = self.counter.live
        self.counter.take_peak()
        ids = torch.zeros(1, num_tokens, dtype=torch.long, device="meta")
        if self.spec.general_reason:
            self._cache = self.model(input_ids=ids, cache=self._cache, use_cache=True).cache
        else:
            self.model(input_ids=ids, position_ids=ids, use_cache=False)
        self._note_peak(self._peaks, _AROUND_BLOCKS)
        return {module: peak - live_at_start for module, peak in self._peaks.items()}

    def _note_peak(self, peaks: dict[str, int], module: str, *_: Any) -> None:
        peaks[module] = max(peaks[module], self.counter.take_peak())

    def _run_block(self, index: int, /, *args: Any, **kwargs: Any) -> Any:
        self._note_peak(self._peaks, _AROUND_BLOCKS)
        live = self.counter.live  # it may hold more of earlier blocks than when this kind first ran
        key = (self._kinds[index], self.spec.blocks[index], outline(args), outline(kwargs))
        if key in self._calls:
            output = map_tensors(torch.empty_like, self._calls[key].output)
        else:
            output = self._call_block(index, args, kwargs)
            rises = {module: peak - live for module, peak in self._module_peaks.items()}
            with self.counter.paused():
                self._calls[key] = _BlockCall(map_tensors(torch.empty_like, output), rises)
        for module, rise in self._calls[key].rises.items():
            self._peaks[module] = max(self._peaks[module], live + rise)
        return output

    def _call_block(self, index: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if index not in self._blocks:
            with self.counter.paused():
                self._blocks[index] = self._copy_block(index)
        self._module_peaks.clear()
        output = self._blocks[index](*args, **kwargs)
        self._note_peak(self._module_peaks, str(index))

        passed = [value for value in (*args, *kwargs.values()) if isinstance(value, MutableMapping | list)]
        if not isinstance(output, Tensor):
            passed.append(list(output[1:]))
        if self.spec.hands_on:
            self.handed_on = max(self.handed_on, sum(tensor.nbytes for tensor in tensors_in(passed)))
        return output

    def _copy_block(self, index: int) -> nn.Module:
        source = self.meta_model.blocks[index]
        other_experts = [expert for experts in experts_in(source) for expert in list(experts)[1:] if expert]
        block = self._copy(source, dict.fromkeys(map(id, other_experts)))
        for experts in experts_in(block):
            vars(experts)["forward"] = partial(_run_one_expert, experts)
        spec = self.spec.blocks[index]
        for attention in spec.attentions:
            set_handler(block.get_submodule(attention.name), _attend)
        for mixer in spec.mixers:
            module = block.get_submodule(mixer.name)
            module.forward = partial(self._run_mixer, module.forward, mixer)
        for name, child in block.named_children():
            child.register_forward_hook(partial(self._note_peak, self._module_peaks, f"{index}.{name}"))
        return block

    def _copy(self, source: nn.Module, memo: dict[int, Any]) -> Any:
        module = copy.deepcopy(source, memo).to("meta", self.dtype)
        use_attention(module, EAGER if self.spec.general_reason else PACKED)
        for name in linear_names(module):
            layer: Any = module.get_submodule(name)
            layer.forward = partial(_project, layer.out_features)
        return module

    def _run_mixer(self, forward: Any, mixer: MixerSpec, /, *args: Any, **kwargs: Any) -> Any:
        return run_per_sequence(forward, mixer, [self._num_tokens], [self._cache], args, kwargs)


def _kind_of(module: nn.Module) -> tuple[Any, ...]:
    """What blocks have in common if they make the same tensors."""
    shapes = [parameter.shape for parameter in module.parameters(recurse=False)]
    flags = [value for value in vars(module).values() if isinstance(value, bool | str)]
    children = [module[0]] if isinstance(module, Experts) else module.children()
    return type(module), *shapes, *flags, *map(_kind_of, children)


def _project(out_features: int, x: Tensor) -> Tensor:
    """A layer that converts its weight a chunk at a time holds its outputs twice as it joins them."""
    return x.new_empty(*x.shape[:-1], out_features).clone()


def _attend(query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> Tensor:
    """What the kernels need besides their result is counted by the planner."""
    num_heads, num_tokens = query.shape[1:3]
    return query.new_empty(1, num_tokens, num_heads, value.shape[-1])


def _run_one_expert(experts: Experts, *args: Tensor, **kwargs: Tensor) -> Tensor:
    """The worst case, in which one expert is sent every token."""
    hidden, _, topk_weights = experts.routing(*args, *kwargs.values())
    sums = torch.zeros_like(hidden)
    sums += experts.output_of(0, hidden.clone()) * topk_weights[:, :1]
    return experts.as_output(sums)
