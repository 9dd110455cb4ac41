"""One rank's share of a model in memory, with its paged cache: tokens in, logits out."""

import math
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from snugfit.architectures.experts import Experts, mlp_of
from snugfit.architectures.meta_model import MetaModel
from snugfit.config.constants import MAX_CAPTURED_BATCH, pages_for
from snugfit.distributed.group import ProcessGroup
from snugfit.engine.cuda_graphs import CudaGraphs
from snugfit.kernels.interface import BatchMetadata, Span
from snugfit.model.activation_peaks import FLOAT16_MAX, ActivationPeaks
from snugfit.model.attention import PagedSequences
from snugfit.model.devices import to_device
from snugfit.model.placed import PlacedModel, PlacedModule
from snugfit.model.vision import IMAGE_TOKEN, image_features
from snugfit.planner.planner import Placement
from snugfit.planner.slow_paths import cuda_graphs_obstacle
from snugfit.utils.slow_path_log import SlowPathLog


@dataclass(frozen=True)
class ScheduledSequence:
    """One sequence's share of a step. It is plain data, which passes to every rank."""

    tokens: list[int]  # from `start` on
    start: int
    seq_len: int  # of the whole sequence so far
    pages: list[int]
    sliding_pages: list[int]  # the pages that sliding layers use in turn

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    def span(self, slides: bool = False) -> Span:
        pages = (
            [self.sliding_pages[n % len(self.sliding_pages)] for n in range(pages_for(self.end))]
            if slides
            else self.pages
        )
        return Span(self.start, self.end, pages)


class ModelRunner:
    """With several ranks, each makes the same calls in the same order. Only the first has images, and gets logits."""

    @torch.inference_mode()
    def __init__(
        self,
        meta_model: MetaModel,
        placement: Placement,
        group: ProcessGroup,
        exit_stack: ExitStack,
        slow_paths: SlowPathLog | None = None,
    ) -> None:
        self.slow_paths = slow_paths or SlowPathLog()
        self.meta_model, self.group, self.device_map = meta_model, group, placement.ranks[group.rank]
        costs = self.device_map.costs
        self.spec = costs.inventory.spec
        self.cache_size = costs.cache_size
        self.sliding_pages_per_seq = costs.sliding_pages
        self.prefix_caching_obstacle = costs.prefix_caching_obstacle
        self.local_vocab = costs.shard_plan.vocab
        self.model = PlacedModel(meta_model, self.device_map, placement.config, self.slow_paths, exit_stack)
        self.vocab_shard_sizes = [len(rank.costs.shard_plan.vocab) for rank in placement.ranks[: group.tp_size]]
        self.graphs = None if cuda_graphs_obstacle(placement) else self._cuda_graphs()
        self.hidden = torch.empty(0, device="cpu")  # the last step's
        for block in self.model.blocks if group.tp_size > 1 else ():
            for sublayer in block.module.self_attn, mlp_of(block.module):
                sublayer.register_forward_hook(self._sum_output)

    @torch.inference_mode()
    def forward(self, work: list[ScheduledSequence], rows: list[int], features: Tensor | None = None) -> Tensor:
        """Float32 logits at these rows of the step. `features` has a row for each IMAGE in it."""
        self._advance(work, features, unfused=False)
        return self._logits(rows)

    @torch.inference_mode()
    def logits(self, rows: list[int]) -> Tensor:
        """At further rows of the last step."""
        return self._logits(rows)

    @torch.inference_mode()
    def explain_non_finite(self, work: list[ScheduledSequence], features: Tensor | None = None) -> str:
        """Runs a step again, watching every layer."""
        with ExitStack() as hooks:
            peaks, places = ActivationPeaks(), {}
            watched = [(self.meta_model.block_names[block.index], block) for block in self.model.blocks]
            ends = [
                (self.meta_model.embedding_name, self.model.embedding),
                *watched,
                (self.meta_model.head_name, self.model.head),
            ]
            for name, part in ends:
                if part:
                    hooks.enter_context(peaks.watching(part.module, name))
                    places[name] = part
            self._advance(work, features, unfused=True)
            self._logits([-1])
        layer, found = peaks.first_non_finite(), None
        if layer:
            part = next(part for name, part in places.items() if f"{layer}.".startswith(f"{name}."))
            depth = getattr(part, "index", -1 if part is self.model.embedding else len(self.meta_model.blocks))
            found = [depth, list(peaks.by_layer).index(layer), layer, part.loader.dtype == torch.float16]
        findings: list[Any] = [one for one in self.group.all_gather_object(found) if one]
        _, _, layer, is_half = min(findings or [[0, 0, "the model", False]])
        if is_half:
            return f"{layer} overflows float16, whose largest value is {FLOAT16_MAX:.0f}. Use --dtype bfloat16."
        return f"{layer} gave NaN or infinity. Check the checkpoint with `snugfit verify`."

    @torch.inference_mode()
    def encode_images(self, pixel_values: Tensor, image_sizes: Tensor | None) -> list[Tensor]:
        vision_encoder = self.model.vision_encoder
        assert vision_encoder
        return image_features(vision_encoder.module, vision_encoder.to_device(pixel_values), image_sizes)

    def _cuda_graphs(self) -> CudaGraphs | None:
        loader = self.model.blocks[0].loader
        if not loader.kernels.can_replay:
            return None
        modules = (module for block in self.model.blocks for module in block.module.modules())
        if any(isinstance(module, Experts) and not module.fused for module in modules):
            self.slow_paths.report("Decoding runs without CUDA graphs: the experts run one by one.")
            return None
        return CudaGraphs(loader.device, lambda: loader.kernels.can_replay, self.slow_paths)

    def _advance(self, work: list[ScheduledSequence], features: Tensor | None, unfused: bool) -> None:
        parts, group, tokens = self.model, self.group, [token for item in work for token in item.tokens]
        hidden = self._embed(parts.embedding, tokens, features) if parts.embedding else self._received(len(tokens))
        hidden = self._through_blocks(hidden, work, unfused)
        if group.pp_size > 1:  # the last stage sends to the first, which has the head
            group.send_to_next_stage(to_device(hidden, group.device, torch.float32))
            hidden = self._received(len(tokens)) if parts.head else hidden
        self.hidden = hidden[0]

    def _through_blocks(self, hidden: Tensor, work: list[ScheduledSequence], unfused: bool) -> Tensor:
        rotary, prefetcher = self.model.rotary, self.model.prefetcher
        unfused |= hidden.shape[1] >= (prefetcher.min_tokens if prefetcher else math.inf)
        graphs = self.graphs if not unfused and hidden.shape[1] == len(work) <= MAX_CAPTURED_BATCH else None
        pages = pages_for(self.cache_size.max_model_len) if graphs else 0
        step = cache(lambda device, slides: BatchMetadata([item.span(slides) for item in work], device, pages))
        computed = cache(lambda kind: rotary.cos_sin([(item.span(), item.seq_len) for item in work], kind))
        angles = cache(lambda kind, device, dtype: to_device(computed(kind), device, dtype))
        given = [
            (angles(rotary.layer_types[b.index], b.loader.device, b.loader.dtype), step(b.loader.device, b.is_sliding))
            for b in self.model.blocks
        ]
        first = self.model.blocks[0].to_device(hidden)

        def compute() -> Tensor:
            hidden = first
            for block, (own_angles, own_step) in zip(self.model.blocks, given, strict=True):
                hidden = (block.module if unfused else block.fast)(
                    block.to_device(hidden),
                    position_embeddings=own_angles,
                    attention_mask=None,
                    sequences=PagedSequences(block.loader.kernels, block.cache, own_step),
                )
            return hidden

        if not graphs:
            return compute()
        tensors = (t for own, step in given for t in [*(own if isinstance(own, tuple) else [own]), *step.tensors])
        return graphs.run(len(work), [first, *dict.fromkeys(tensors)], compute)

    def _embed(self, embedding: PlacedModule, tokens: list[int], features: Tensor | None) -> Tensor:
        own, device = self.local_vocab, embedding.loader.device
        ids = torch.tensor([[token - own.start if token in own else 0 for token in tokens]], device=device)
        hidden = embedding.to_device(embedding.module(ids))
        if foreign := [place for place, token in enumerate(tokens) if token not in own]:
            hidden[0, foreign] = 0
        if features is not None:
            hidden[0, [place for place, token in enumerate(tokens) if token == IMAGE_TOKEN]] = embedding.to_device(
                features
            )
        hidden = self._summed(hidden) if self.group.tp_size > 1 else hidden
        return hidden * getattr(self.meta_model.config, "embedding_multiplier", 1.0)

    def _logits(self, rows: list[int]) -> Tensor:
        norm, head, config = self.model.norm, self.model.head, self.meta_model.config
        if not (norm and head):
            return self.hidden[:0]
        logits = head(norm(self.hidden[rows])).float()
        if self.group.tp_size > 1:
            logits = self.group.gather_columns(
                to_device(logits, self.group.device, torch.float32), self.vocab_shard_sizes
            )
        # transformers leaves the cap out where Gemma 3 has a tower.
        if (cap := getattr(config, "final_logit_softcapping", None)) and not self.meta_model.family.has_vision_encoder:
            logits = logits.div_(cap).tanh_().mul_(cap)
        return logits.div_(scale) if (scale := getattr(config, "logits_scaling", None)) else logits

    def _received(self, tokens: int) -> Tensor:
        shape = 1, tokens, self.meta_model.config.hidden_size
        return self.group.recv_from_previous_stage(torch.empty(shape, dtype=torch.float32, device=self.group.device))

    def _summed(self, x: Tensor) -> Tensor:
        """In one dtype, since another rank may have offloaded this part."""
        dtype = self.model.dtype or (torch.float32 if self.group.device.type == "cpu" else self.meta_model.dtype)
        return to_device(self.group.all_reduce(to_device(x, self.group.device, dtype)), x.device, x.dtype)

    def _sum_output(self, module: nn.Module, inputs: Any, output: Any) -> Any:
        return (self._summed(output[0]), *output[1:]) if isinstance(output, tuple) else self._summed(output)
