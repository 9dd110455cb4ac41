"""Puts the findings of the dry pass together as a ModelSpec."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
import transformers
from torch import Tensor

from snugfit.architectures.building import build_model, find_main_modules, is_in_language_model, takes_images
from snugfit.architectures.context import DEFAULT_CONTEXT, long_rope_threshold, stated_context
from snugfit.architectures.dry_pass import data_flow
from snugfit.architectures.dry_pass.caching import Unsupported, try_cache
from snugfit.architectures.dry_pass.mixer_kernels import has_mixer_kernels
from snugfit.architectures.dry_pass.packing import PackedModel, find_mixers
from snugfit.architectures.dry_pass.paged_attention import describe_attentions
from snugfit.architectures.dry_pass.plain.block import plain_block_of
from snugfit.architectures.dry_pass.stand_ins import StandInWeights, short_scans
from snugfit.architectures.dry_pass.tensor_parallel import tp_styles, with_sharded_heads
from snugfit.architectures.dry_pass.trace import Call, Trace, is_close
from snugfit.architectures.dry_pass.vision import is_audio_module, vision_spec
from snugfit.architectures.experts import experts_class, has_plain_gate
from snugfit.architectures.linears import is_plain_linear
from snugfit.architectures.mixers import new_cache
from snugfit.architectures.processors import image_settings
from snugfit.architectures.spec import BlockSpec, CacheSpec, MixerSpec, ModelSpec, MoESpec
from snugfit.architectures.stubs import first_output
from snugfit.checkpoint.reader import CONFIG, Checkpoint
from snugfit.utils.errors import InputError

_NUM_TOKENS = 8
_CAUSAL_TOLERANCE = 1e-3
_LARGE_GAIN = 16.0  # activations then pass any clamp that a block may have
_MAX_KEPT_SPECS = 64
_specs: dict[str, ModelSpec] = {}  # by config: a checkpoint and its source share one


def model_spec(checkpoint: Checkpoint, trust_remote_code: bool = False) -> ModelSpec:
    """Needs only config.json, and for a model that takes images the processor's files."""
    config = {key: value for key, value in checkpoint.config.items() if key != "quantization_config"}
    key = json.dumps([config, image_settings(checkpoint)])
    if key in _specs and not trust_remote_code:
        return _specs[key]

    with quietly_on_cpu():
        model = build_model(checkpoint, torch.float32, trust_remote_code)
        weights = StandInWeights(model)
        with weights, short_scans(model):
            dry_pass = _DryPass(model, checkpoint, weights)
            spec = dry_pass.run()
            if spec.vision_modules != spec.audio_modules:
                spec = replace(spec, vision=vision_spec(model, spec, checkpoint, dry_pass.blocks_name, dry_pass.ids))
    if not trust_remote_code and len(_specs) < _MAX_KEPT_SPECS:
        _specs[key] = spec
    return spec


def require_runnable(spec: ModelSpec, checkpoint: Checkpoint) -> None:
    if spec.refusal:
        raise InputError(f"{checkpoint.folder / CONFIG} describes a model that the engine cannot run: {spec.refusal}.")


@contextmanager
def quietly_on_cpu() -> Iterator[None]:
    """What transformers says of these runs, such as that a GPU kernel is missing, does not concern the user."""
    with ExitStack() as exit_stack:
        exit_stack.enter_context(torch.inference_mode())
        if torch.get_default_device().type != "cpu":
            exit_stack.enter_context(torch.device("cpu"))
        exit_stack.callback(transformers.logging.set_verbosity, transformers.logging.get_verbosity())
        transformers.logging.set_verbosity_error()
        yield


class _DryPass:
    """Tries the general, the packed and the fused path in turn. Each is judged by transformers' plain forward."""

    def __init__(self, model: Any, checkpoint: Checkpoint, weights: StandInWeights) -> None:
        self.model = model
        self.weights = weights
        self.config = model.config.get_text_config()
        _refuse_encoder(model, checkpoint)
        self.blocks_name, _, head_name = find_main_modules(model, checkpoint)
        self.blocks = model.get_submodule(self.blocks_name)
        self.ids = _ordinary_ids(model.config)
        self.trace = Trace(self.blocks_name)
        try:
            with self.trace.recording(model):
                output = model(input_ids=self.ids[:, :_NUM_TOKENS], use_cache=False)
        except Exception as error:  # the model's code may raise anything
            raise InputError(
                f"{checkpoint.folder / CONFIG} describes a model that does not run on text: {_describe(error)}"
            ) from error
        self.logits = output.logits if hasattr(output, "logits") else first_output(output)
        head = model.get_submodule(head_name)
        is_called = any(call.name == head_name for call in self.trace.root.walk())
        if not is_called or not (is_plain_linear(head) or id(head.weight) in weights.multiplied):
            raise InputError(f"{checkpoint.folder / CONFIG} describes a model whose logits no linear layer gives.")
        block_calls = self.trace.block_calls()
        if not block_calls or not all(_passes_hidden_states(call) for _, call in block_calls):
            raise InputError(f"{checkpoint.folder / CONFIG} describes blocks that do not pass on hidden states.")
        if not model.is_custom_code():
            self._require_causal(checkpoint)

    def _require_causal(self, checkpoint: Checkpoint) -> None:
        problem = f"{checkpoint.folder / CONFIG} describes a model that does not generate one token after another"
        if not isinstance(self.model, transformers.GenerationMixin):
            raise InputError(f"{problem}.")
        length = _NUM_TOKENS // 2
        prefix_logits = self.model(input_ids=self.ids[:, :length], use_cache=False).logits
        if not is_close(prefix_logits, self.logits[:, :length], _CAUSAL_TOLERANCE):
            raise InputError(f"{problem}: its logits depend on later tokens, as an encoder's do.")

    def run(self) -> ModelSpec:
        spec = self._structure()
        try:
            trial = try_cache(self.model, self.ids[:, :_NUM_TOKENS], self.logits, len(self.blocks))
        except Exception as error:
            reason = _reason(error, "it fails with its cache")
            return replace(spec, refusal=reason, general_reason=reason)
        blocks = [replace(block, cache=cache) for block, cache in zip(spec.blocks, trial.blocks, strict=True)]
        spec = replace(
            spec, blocks=tuple(blocks), takes_chunks=trial.takes_chunks, needs_position_ids=trial.needs_position_ids
        )
        try:
            return self._packed(spec)
        except Exception as error:
            spec = replace(spec, general_reason=_reason(error, "it fails without its masks or its cache"))
        if not spec.is_sequential:
            return replace(spec, pipeline_obstacle="it runs its blocks more than once")
        if not trial.has_block_layers:
            return replace(spec, pipeline_obstacle="its cache cannot be divided by block")
        return spec

    def _structure(self) -> ModelSpec:
        block_calls = self.trace.block_calls()
        indices = [index for index, _ in block_calls]
        is_sequential = data_flow.is_sequential(indices)
        steps = indices if is_sequential else range(len(indices))
        calls_by_step = {step: call for step, (_, call) in zip(steps, block_calls, strict=True)}
        read_later = data_flow.outputs_read_later(
            self.model, self.blocks_name, calls_by_step, self.ids[:, :_NUM_TOKENS]
        )
        blocks = [BlockSpec(runs_on_text=False)] * len(self.blocks)
        for index, call in block_calls:
            blocks[index] = BlockSpec(
                moe=self._moe_of(call),
                output_length=None if isinstance(call.output, Tensor) else len(call.output),
                tp_styles=tp_styles(self.model, call.name),
            )
        calls = [call for _, call in block_calls]
        layer_configs = self.config.per_layer_config if hasattr(self.config, "num_hidden_layers") else [self.config]
        num_heads = max(_head_count(config, "num_attention_heads") for config in layer_configs)
        num_kv_heads = max(_head_count(config, "num_key_value_heads") for config in layer_configs)
        vision_modules = self._vision_modules()
        return ModelSpec(
            blocks=tuple(blocks),
            hidden_size=max(call.input.numel() for call in calls) // _NUM_TOKENS,
            vocab_size=self.logits.shape[-1],
            max_model_len=stated_context(self.model) or DEFAULT_CONTEXT,
            num_heads=num_heads,
            num_kv_heads=num_kv_heads or num_heads,
            sliding_window=0,
            long_rope_threshold=long_rope_threshold(self.config),
            refusal=None,
            general_reason=None,
            takes_chunks=True,
            needs_position_ids=False,
            pipeline_obstacle=None,
            steps=tuple(range(len(blocks)) if is_sequential else indices),
            read_later=frozenset(read_later),
            is_chained=False,
            hands_on=data_flow.hands_on(calls) or bool(read_later),
            vision_modules=vision_modules,
            audio_modules=tuple(name for name in vision_modules if is_audio_module(self.model, name)),
            vision=None,
        )

    def _packed(self, spec: ModelSpec) -> ModelSpec:
        """Returns the spec for the packed path, or raises if the model cannot take it."""
        ids = self.ids[:, :_NUM_TOKENS]
        cache = new_cache(self.model)
        if cache is None:
            raise Unsupported("it has a cache class of its own")
        if not spec.takes_chunks:
            raise Unsupported("after the first chunk of a prompt it takes one token at a time")
        if [index for index, _ in self.trace.block_calls()] != list(range(len(self.blocks))):
            raise Unsupported("it does not run each block once")
        cache_trace = Trace(self.blocks_name)
        with cache_trace.recording(self.model):
            self.model(input_ids=ids, cache=cache_trace.watched(cache), use_cache=True)
        attentions = describe_attentions(self.model, ids, self.blocks_name)
        mixers = find_mixers(cache_trace, attentions)
        packed = PackedModel(self.model, attentions, mixers)
        packed.check(ids, self.logits)

        blocks = []
        for index, block in enumerate(spec.blocks):
            prefix = f"{self.blocks_name}.{index}."
            block_attentions = tuple(found for name, found in attentions.items() if name.startswith(prefix))
            block_mixers = tuple(found for name, found in mixers.items() if name.startswith(prefix))
            state = CacheSpec(state_bytes=block.cache.state_bytes)
            blocks.append(replace(block, attentions=block_attentions, mixers=block_mixers, cache=state))
        window = max((attention.reach or 0 for attention in attentions.values()), default=0)
        return self._fused(replace(spec, blocks=tuple(blocks), sliding_window=window), packed)

    def _fused(self, spec: ModelSpec, packed: PackedModel) -> ModelSpec:
        """It runs at the last positions of the context, since some models scale their queries only there."""
        start = max(0, spec.max_model_len - _NUM_TOKENS)
        self.weights.gain = _LARGE_GAIN
        try:
            other_calls = packed.record(Trace(self.blocks_name), self.ids[:, _NUM_TOKENS:], start)
            calls = packed.record(Trace(self.blocks_name, is_detailed=True), self.ids[:, :_NUM_TOKENS], start)
            blocks = []
            for module, call, block in zip(self.blocks, calls, spec.blocks, strict=True):
                block = replace(block, mixers=tuple(_with_kernels(mixer, module, call) for mixer in block.mixers))
                blocks.append(replace(block, plain=plain_block_of(module, call, block, packed.attention_inputs)))
        finally:
            self.weights.gain = 1.0
        blocks = with_sharded_heads(self.model, calls, blocks)
        return replace(
            spec, blocks=tuple(blocks), is_chained=not spec.hands_on and data_flow.is_chained(calls, other_calls)
        )

    def _moe_of(self, block_call: Call) -> MoESpec | None:
        for call in block_call.walk():
            module = self.model.get_submodule(call.name)
            if not experts_class(module):
                continue
            name = call.name.removeprefix(f"{block_call.name}.")
            _, *routing = call.arguments.values()
            top_k = routing[0].shape[-1] if routing else int(call.input.any(-1).sum()) // _NUM_TOKENS
            return MoESpec(name, len(module.down_proj), top_k, is_plain=has_plain_gate(module))
        return None

    def _vision_modules(self) -> tuple[str, ...]:
        """The outermost modules with parameters that lie outside the language model, and that text does not call."""
        if not takes_images(self.model):
            return ()
        called = {call.name for call in self.trace.root.walk()}
        language_model = self.blocks_name.rpartition(".")[0]
        names: list[str] = []
        for name, module in self.model.named_modules():
            if name.startswith((f"{self.blocks_name}.", *(f"{outer}." for outer in names))):
                continue
            if not name or (name.startswith(language_model) and is_in_language_model(self.model, name)):
                continue
            is_called = any(other == name or other.startswith(f"{name}.") for other in called)
            if not is_called and next(module.parameters(), None) is not None:
                names.append(name)
        return tuple(names)


def _with_kernels(mixer: MixerSpec, block: Any, block_call: Call) -> MixerSpec:
    calls = [call for call in block_call.children if call.name == f"{block_call.name}.{mixer.name}"]
    if not mixer.has_state or len(calls) != 1:
        return mixer
    return replace(mixer, has_kernels=has_mixer_kernels(block.get_submodule(mixer.name), calls[0], block_call.input))


def _passes_hidden_states(call: Call) -> bool:
    """Whether a block takes them first, and returns them alone or first in a plain tuple or list."""
    hidden = call.arguments.get(0, call.kwargs.get("hidden_states"))
    return isinstance(hidden, Tensor) and type(call.output) in (Tensor, tuple, list)


def _refuse_encoder(model: Any, checkpoint: Checkpoint) -> None:
    config = model.config.get_text_config()
    path = checkpoint.folder / CONFIG
    if getattr(config, "is_causal", None) is False:
        raise InputError(f"{path} sets is_causal to false, which makes the model an encoder.")
    # With images, this key may only mean that a prompt's tokens see each other.
    if getattr(config, "use_bidirectional_attention", None) in (True, "all") and not takes_images(model):
        raise InputError(f"{path} sets use_bidirectional_attention, which makes the model an encoder.")


def _ordinary_ids(config: Any) -> Tensor:
    """Two runs of token ids, none of which the config gives a meaning."""
    special = set()
    for section in (config, config.get_text_config()):
        for key, value in vars(section).items():
            if "token" in key and isinstance(value, int):
                special.add(value)
    vocab_size = config.get_text_config().vocab_size
    candidates = [token % vocab_size for token in range(5, 5 + 3 * (len(special) + 2 * _NUM_TOKENS), 3)]
    ordinary = [token for token in candidates if token not in special] or candidates
    return torch.tensor([(ordinary * 2 * _NUM_TOKENS)[: 2 * _NUM_TOKENS]])


def _head_count(config: Any, key: str) -> int:
    count = getattr(config, key, None)
    return count if isinstance(count, int) else 0


def _reason(error: Exception, failure: str) -> str:
    return str(error) if isinstance(error, Unsupported) else f"{failure} ({_describe(error)})"


def _describe(error: Exception) -> str:
    first_line = str(error).partition("\n")[0]
    return f"{type(error).__name__}: {first_line:.200}"
