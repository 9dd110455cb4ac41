"""Runs one rank's shard of a model over its KV cache: scheduled sequences in, logits out."""

from collections.abc import Collection, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from snugfit.architectures.experts import Experts
from snugfit.architectures.meta_model import MetaModel
from snugfit.architectures.stubs import first_output
from snugfit.architectures.tensors import tensors_in
from snugfit.config.constants import MAX_CAPTURED_BATCH, general_chunk_size, pages_for
from snugfit.distributed.group import ProcessGroup
from snugfit.engine.cuda_graphs import CudaGraphs
from snugfit.engine.non_finite import NonFiniteTracer
from snugfit.model.encoded_images import EncodedImages
from snugfit.model.forward_context import ScheduledSequence
from snugfit.model.handover import hidden_states_of, with_hidden_states
from snugfit.model.placed import PlacedModel
from snugfit.model.snapshots import SnapshotCopy
from snugfit.model.stage import BlockCall, Stage
from snugfit.planner.planner import Placement
from snugfit.planner.slow_paths import cuda_graphs_obstacle
from snugfit.utils.slow_path_log import SlowPathLog


class ModelRunner:
    """With several ranks, each makes the same calls in the same order. Only rank 0 encodes images, and gets logits.

    The tokens of a batch are laid end to end, with no padding. A row is an index into them.
    """

    @torch.inference_mode()
    def __init__(
        self,
        meta_model: MetaModel,
        placement: Placement,
        group: ProcessGroup,
        exit_stack: ExitStack,
        slow_paths: SlowPathLog | None = None,
    ) -> None:
        self.meta_model = meta_model
        self.group = group
        self.slow_paths = slow_paths or SlowPathLog()
        self.placement = placement
        self.device_map = placement.ranks[group.rank]

        costs = self.device_map.costs
        self.spec = costs.inventory.spec
        self.vocab_size = self.spec.vocab_size
        self.cache_size = costs.cache_size
        self.sliding_pages_per_seq = costs.sliding_pages
        self.prefix_caching_obstacle = costs.prefix_caching_obstacle

        self.model = PlacedModel(meta_model, self.device_map, placement.config, group, self.slow_paths, exit_stack)
        self.context = self.model.context
        self.stage = Stage(self.model, group)
        self.graphs = None if cuda_graphs_obstacle(placement) else self._make_cuda_graphs()

    @property
    def kernels_name(self) -> str:
        """The kernels of the last block, which is on the fastest device."""
        loader = self.model.blocks[-1].loader
        return loader.kernels.name

    @property
    def head_is_on_gpu(self) -> bool:
        return self.model.home.device.type != "cpu"

    @torch.inference_mode()
    def forward(self, batch: list[ScheduledSequence], rows: list[int], running: Collection[int] = ()) -> Tensor:
        """Runs a step, and returns float32 logits at `rows`. Only the `running` sequences keep their state."""
        restarted = {scheduled.id for scheduled in batch if scheduled.start == 0}
        self._keep_state_of(set(running) - restarted)
        return self._run_step(batch, rows, unfused=False)

    @torch.inference_mode()
    def copy_snapshots(self, saves: list[SnapshotCopy], restores: list[SnapshotCopy], running: list[int]) -> None:
        """Runs between two steps. A sequence that has just ended still has its state and pages, and can be saved."""
        for copy in saves:
            self.model.snapshots.save(copy)
        self._keep_state_of(set(running))
        for copy in restores:
            self.model.snapshots.restore(copy)

    @torch.inference_mode()
    def logits(self, rows: list[int]) -> Tensor:
        """Returns the logits at further rows of the last step."""
        self.context.begin([])
        return self.stage.run([], rows)

    @torch.inference_mode()
    def explain_non_finite(self, batch: list[ScheduledSequence]) -> str:
        """Runs a step again, unfused, and returns a message that names the first layer to give NaN or infinity."""
        tracer = NonFiniteTracer(self.meta_model, self.model)
        self.context.caches.pop(batch[0].id, None)
        if batch[0].start == 0 or not self.spec.has_state:  # state cannot be rewound to the start of the step
            with tracer.tracing():
                self._run_step(batch, [-1], unfused=True)
        return tracer.explain(self.group)

    @torch.inference_mode()
    def encode_images(self, inputs: dict[str, Any]) -> EncodedImages:
        assert self.model.image_encoder
        return self.model.image_encoder.encode(inputs)

    def _keep_state_of(self, sequence_ids: set[int]) -> None:
        caches = self.context.caches
        for sequence_id in caches.keys() - sequence_ids:
            del caches[sequence_id]

    def _make_cuda_graphs(self) -> CudaGraphs | None:
        loader = self.model.blocks[0].loader
        if not loader.kernels.can_replay:
            return None
        for block in self.model.blocks:
            if any(isinstance(module, Experts) and not module.fused for module in block.module.modules()):
                self.slow_paths.report("Decoding runs without CUDA graphs: the experts run one by one.")
                return None
        return CudaGraphs(loader.device, lambda: loader.kernels.can_replay, self.slow_paths)

    def _run_step(self, batch: list[ScheduledSequence], rows: list[int], unfused: bool) -> Tensor:
        self.stage.hidden_states = []
        *earlier_passes, last_pass = self._passes(batch)
        for sequences in earlier_passes:
            self._run_pass(sequences, None, unfused)
        return self._run_pass(last_pass, rows, unfused)

    def _passes(self, batch: list[ScheduledSequence]) -> Iterator[list[ScheduledSequence]]:
        """Text is packed into one pass. Images take passes of their own, as does all on the general path."""
        if self.spec.general_reason:
            yield from ([chunk] for scheduled in batch for chunk in self._general_chunks(scheduled))
            return
        for has_images, sequences in groupby(batch, key=lambda scheduled: scheduled.images is not None):
            if has_images:
                yield from ([scheduled] for scheduled in sequences)
            else:
                yield list(sequences)

    def _general_chunks(self, scheduled: ScheduledSequence) -> Iterator[ScheduledSequence]:
        start = scheduled.start
        num_keys = max(scheduled.end, scheduled.images.num_cross_keys if scheduled.images else 0)
        while start < scheduled.end:
            size = general_chunk_size(self.spec.num_heads, num_keys)
            if start > 0 and not self.spec.takes_chunks:
                size = 1
            end = min(start + size, scheduled.end)
            yield scheduled.part(start, end)
            start = end

    def _run_pass(self, batch: list[ScheduledSequence], rows: list[int] | None, unfused: bool) -> Tensor:
        """The blocks run through a CUDA graph if the pass is a small enough decode."""
        num_tokens = sum(len(scheduled.tokens) for scheduled in batch)
        prefetcher = self.model.prefetcher
        if prefetcher and num_tokens >= prefetcher.min_tokens:
            unfused = True  # only unfused layers bring their offloaded weights to the GPU
        if batch[0].images and (batch[0].images.two_way_masks or batch[0].position_ids):
            unfused = True  # a fused block is causal, and rotates by one position

        is_decode = num_tokens == len(batch) and not batch[0].images
        if not (self.graphs and is_decode and not unfused and len(batch) <= MAX_CAPTURED_BATCH):
            self.context.begin(batch, unfused)
            return self.stage.run(batch, rows)
        # A graph's page table cannot change its shape.
        self.context.begin(batch, min_pages=pages_for(self.cache_size.max_model_len))
        return self.stage.run(batch, rows, partial(self._run_graph, self.graphs))

    def _run_graph(self, graphs: CudaGraphs, calls: list[BlockCall]) -> Tensor:
        first_block, first_args, first_kwargs = calls[0]
        device = first_block.loader.device
        first_hidden = hidden_states_of(*first_block.on_device(first_args, first_kwargs))
        moved_calls = []
        for block, args, kwargs in calls:
            args, kwargs = with_hidden_states(first_hidden, args, kwargs)
            moved_calls.append((block, *block.on_device(args, kwargs)))

        inputs: list[Tensor] = []
        for block, args, kwargs in moved_calls:
            inputs += tensors_in([args, kwargs])
            for attention in block.attentions:
                inputs += self.context.metadata(device, attention.is_sliding).tensors

        def run_blocks() -> Tensor:
            hidden = first_hidden
            for block, args, kwargs in moved_calls:
                args, kwargs = with_hidden_states(hidden, args, kwargs)
                hidden = first_output(block.run(args, kwargs))
            return hidden

        return graphs.run(list(dict.fromkeys(inputs)), run_blocks)
