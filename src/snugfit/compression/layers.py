"""The layers that are quantized, and the name and layout of each tensor in the output."""

import logging
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from snugfit.architectures.meta_model import MetaModel
from snugfit.checkpoint.header import TensorSpec
from snugfit.compression.calibration.tasks import Task
from snugfit.compression.request import Request
from snugfit.config.presets import WHOLE_ROW
from snugfit.config.scheme import Scheme
from snugfit.conversion.compatibility.facts import planned_facts
from snugfit.conversion.compatibility.plan import Move, Plan, is_dropped, separates_experts
from snugfit.conversion.compatibility.published_names import published
from snugfit.conversion.compatibility.rules import broken_rules, conditions
from snugfit.conversion.compatibility.targets import FORMATS
from snugfit.conversion.naming import converted_for, taken_apart, with_modules
from snugfit.formats.layouts import Entry
from snugfit.formats.layouts.writing import planned_entry
from snugfit.planner.vllm import can_shard_heads
from snugfit.utils.errors import InputError

log = logging.getLogger(__name__)


class _StoredScale(NamedTuple):
    name: str
    spec: TensorSpec


@dataclass(frozen=True)
class Layers:
    meta_model: MetaModel
    request: Request
    tasks: dict[str, Task]  # by module name

    @property
    def group_size(self) -> int:
        """The group size that the largest number of layers have."""
        counts = Counter(task.scheme.group_size for task in self.tasks.values() if task.scheme)
        commonest = max(counts, key=lambda size: counts[size], default=None)
        return commonest or WHOLE_ROW

    @property
    def solved_head(self) -> str | None:
        """The output layer, or the embedding that serves as one, where it is solved rather than rounded."""
        meta_model = self.meta_model
        if not (self.request.mix and self.request.recipe.method.uses_gptq):
            return None
        head = meta_model.entries[f"{meta_model.head_name}.weight"]
        for name in (meta_model.head_name, meta_model.embedding_name):
            if name in self.tasks and meta_model.entries[f"{name}.weight"] == head:
                return name
        return None

    @cached_property
    def plan(self) -> Plan:
        added = {scale.name: scale.spec for scale in self._scales.values()}
        return with_modules(Plan(self.request.format, list(self._moves.values()), added=added), self.meta_model)

    def move_of(self, parameter: str) -> Move:
        return self._moves[self.meta_model.entries[parameter]]

    def stored_name_of_layer(self, layer: str) -> str:
        return self.move_of(f"{layer}.weight").target.stem

    def stored_name_of_scale(self, name: str) -> str:
        return self._scales[name].name

    def with_schemes(self, schemes: dict[str, Scheme]) -> "Layers":
        changed = {name: replace(self.tasks[name], scheme=scheme) for name, scheme in schemes.items()}
        return replace(self, tasks=self.tasks | changed)

    def check_engine(self) -> None:
        """Raises if the engine that was asked for would not load the result. If none was, it warns for vLLM."""
        request = self.request
        engine = request.engine or "vllm"
        scales = {name: Entry(name, spec.shape, (name,)) for name, spec in self.plan.added.items()}
        facts = planned_facts(self.meta_model.checkpoint.config, request.target.format, self.plan.entries | scales)
        for rule in broken_rules(engine, facts):
            if request.engine:
                raise InputError(f"{engine} would not load the result. {rule['reason']}")
            log.warning("vLLM will not load this. %s", rule["reason"])
        if request.engine:
            needs = conditions(engine, facts)
            if needs:
                log.warning("%s loads the result, %s.", engine, ", ".join(needs))
        if request.engine == "vllm" and request.tensor_parallel_size > 1:
            self._check_vllm_shards_heads(request.tensor_parallel_size)

    def _check_vllm_shards_heads(self, num_ranks: int) -> None:
        num_heads = self.meta_model.config.num_attention_heads
        num_kv_heads = getattr(self.meta_model.config, "num_key_value_heads", 0) or num_heads
        if not can_shard_heads(num_heads, num_kv_heads, num_ranks):
            log.warning(
                "vLLM cannot shard %d heads over %d ranks. Give it --pipeline-parallel-size.", num_heads, num_ranks
            )

    @cached_property
    def _moves(self) -> dict[Entry, Move]:
        """How each weight is written, by its entry in the source."""
        meta_model = self.meta_model
        catalog = meta_model.catalog
        schemes = {meta_model.entries[f"{name}.weight"]: task.scheme for name, task in self.tasks.items()}
        entries = taken_apart(meta_model, self._changed_parameters())
        # Other quantizers change names, and so does transformers when it saves experts stacked.
        if self.request.engine or catalog.quantized or entries.keys() != catalog.entries.keys():
            entries = published(entries, meta_model.checkpoint.config)

        moves = {}
        for name, entry in entries.items():
            scheme = schemes.get(entry)
            if scheme:
                moves[entry] = Move(entry, planned_entry(self.request.format, name, entry.shape, scheme))
            elif not is_dropped(catalog, entry, FORMATS["bf16"]):  # an earlier quantizer's scales are stale
                dtype = catalog.model_dtype if entry.scheme else meta_model.checkpoint.tensors[entry.tensors[0]].dtype
                moves[entry] = Move(entry, Entry(name, entry.shape, (name,)), dtype)
        return moves

    def _changed_parameters(self) -> set[str]:
        """The parameters that must be written each by itself, even if the source stacks or fuses them."""
        meta_model = self.meta_model
        changed = {f"{name}.weight" for name in self.tasks} | converted_for(self.request.engine, meta_model)
        experts = meta_model.name_map.expert_parameters
        is_quantized = any(task.scheme for task in self.tasks.values()) or self.request.recipe.method.kv_cache_scales
        format = self.request.format if is_quantized else "float"
        changes_experts = self.request.is_gguf or not changed.isdisjoint(experts)
        if separates_experts(meta_model.checkpoint.config, format, changes_experts):
            changed |= experts
        if any(task.smoothed for task in self.tasks.values()):  # it scales other readers of a norm too, such as routers
            for name, entry in meta_model.entries.items():
                is_in_block = name.startswith(f"{meta_model.blocks_name}.") and name not in experts
                if is_in_block and len(entry.shape) == 2 and name.removesuffix(".weight") not in meta_model.tables:
                    changed.add(name)
        return changed

    @cached_property
    def _scales(self) -> dict[str, _StoredScale]:
        """The static scales of activations and of the KV cache, by the names that calibration gives them."""
        if self.request.format == "fp8":
            spec = TensorSpec("F32", ())
        else:
            spec = TensorSpec(self.meta_model.catalog.model_dtype, (1,))
        global_spec = TensorSpec("F32", (1,))

        scales = {}
        for name, task in self.tasks.items():
            if task.input_quantizer and task.has_static_scale:
                stem = self.stored_name_of_layer(name)
                if task.input_quantizer.strategy == "tensor_group":
                    scales[f"{name}.input_global_scale"] = _StoredScale(f"{stem}.input_global_scale", global_spec)
                else:
                    scales[f"{name}.input_scale"] = _StoredScale(f"{stem}.input_scale", spec)
        if self.request.recipe.method.kv_cache_scales:
            for attention in self._cached_attentions():
                layers = [name for name in self.meta_model.entries if name.startswith(f"{attention}.")]
                layer = next(name for name in layers if self.meta_model.entries[name] in self._moves)
                depth = layer.removeprefix(attention).count(".")
                stem = self.move_of(layer).target.name.rsplit(".", depth)[0]
                scales[f"{attention}.k_scale"] = _StoredScale(f"{stem}.k_scale", spec)
                scales[f"{attention}.v_scale"] = _StoredScale(f"{stem}.v_scale", spec)
        return scales

    def _cached_attentions(self) -> list[str]:
        names = []
        for block_name, block in zip(self.meta_model.block_names, self.meta_model.spec.blocks, strict=True):
            names += [f"{block_name}.{attention.name}" for attention in block.attentions]
        return names
