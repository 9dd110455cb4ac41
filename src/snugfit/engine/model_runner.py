"""Runs one rank's shard of a model over its KV cache: scheduled sequences in, logits out."""

from collections.abc import Collection, Iterator
from contextlib import ExitStack
from dataclasses import replace
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from snugfit.architectures.experts import Experts
from snugfit.architectures.meta_model import MetaModel
from snugfit.config.constants import captured_sizes, general_chunk_size, pages_for
from snugfit.distributed.group import ProcessGroup
from snugfit.engine.cuda_graphs import CaptureError, CudaGraphs
from snugfit.engine.non_finite import NonFiniteTracer
from snugfit.kernels.transfers import Upload
from snugfit.model.adapters.selection import Selection
from snugfit.model.encoded_images import EncodedImages
from snugfit.model.forward_context import ScheduledSequence
from snugfit.model.pass_inputs import ALL_ROWS
from snugfit.model.placed import PlacedModel
from snugfit.model.snapshots import SnapshotCopy
from snugfit.model.stage import Stage
from snugfit.planner.planner import Placement
from snugfit.planner.slow_paths import cuda_graphs_obstacle, overlap_obstacle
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
        vocabulary_of: PlacedModel | None = None,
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

        self.model = PlacedModel(
            meta_model, self.device_map, placement.config, group, self.slow_paths, exit_stack, vocabulary_of
        )
        self.can_rewind = self.model.can_rewind  # once all ranks have loaded, whether all can
        self.context = self.model.context
        self.stage = Stage(self.model, group)
        self.slots_apart = frozenset(adapter.slot for adapter in meta_model.adapters if adapter.runs_apart)
        self.graphs: CudaGraphs | None = None
        self._replayed_logits: Tensor | None = None  # of every token, if the last step was a graph's
        self.can_overlap = self.head_is_on_gpu and not overlap_obstacle(placement)

    @property
    def kernels_name(self) -> str:
        """The kernels of the last block, which is on the fastest device."""
        loader = self.model.blocks[-1].loader
        return loader.kernels.name

    @property
    def head_is_on_gpu(self) -> bool:
        return self.model.home.device.type != "cpu"

    @property
    def hidden_states(self) -> Tensor:
        """What the output layer would take, for each token of the last step."""
        if self.graphs and self._replayed_logits is not None:
            return self.graphs.hidden_states
        (hidden,) = self.stage.hidden_states
        return hidden

    @torch.inference_mode()
    def forward(
        self,
        batch: list[ScheduledSequence],
        rows: list[int],
        running: Collection[int] = (),
        upload: Upload | None = None,
        last_tokens: Tensor | None = None,
    ) -> Tensor:
        """Launches a step, and returns float32 logits at `rows`. Only the `running` sequences keep their state.

        `upload` is sent with the step's own inputs. `last_tokens` are those that the step before sampled.
        """
        upload = upload or Upload(self.model.home.device)
        if self.graphs and self.graphs.takes(batch, rows):
            self._replayed_logits = self.graphs.run(batch, upload, last_tokens)
            return self._replayed_logits
        self._replayed_logits = None
        if self.context.caches:
            restarted = {scheduled.id for scheduled in batch if scheduled.start == 0}
            self._keep_state_of(set(running) - restarted)
        return self._run_step(batch, rows, unfused=False, upload=upload, last_tokens=last_tokens)

    @torch.inference_mode()
    def capture_graphs(self) -> None:
        if cuda_graphs_obstacle(self.placement):
            return
        kernels = self.model.home.kernels
        if not all(self.group.all_gather_object(kernels.can_replay)):  # which the kernels have reported
            return
        modules = [module for block in self.model.blocks for module in block.module.modules()]
        has_slow_experts = any(isinstance(module, Experts) and not module.fused and any(module) for module in modules)
        if any(self.group.all_gather_object(has_slow_experts)):
            self.slow_paths.report("Decoding runs without CUDA graphs: the experts run one by one.")
            return

        max_pages = pages_for(self.cache_size.max_model_len)
        slots = {0, *(adapter.slot for adapter in self.meta_model.adapters)} - self.slots_apart
        graphs = CudaGraphs(self.stage, self.group, max_pages, lambda: kernels.can_replay, slots)
        scheduler = replace(self.placement.config.scheduler, max_num_seqs=self.placement.max_num_seqs)
        try:
            graphs.capture(captured_sizes(scheduler.max_logit_rows))
            self.graphs = graphs
        except CaptureError as error:
            self.slow_paths.report(f"Decoding runs without CUDA graphs: {error}.")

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
        if self._replayed_logits is not None:
            return self._replayed_logits[rows]
        return self.stage.run([], self.stage.upload_inputs([], rows, Upload(self.model.home.device)))

    @torch.inference_mode()
    def explain_non_finite(self, batch: list[ScheduledSequence]) -> str:
        """Runs a step again, unfused, and returns a message that names the first layer to give NaN or infinity."""
        tracer = NonFiniteTracer(self.meta_model, self.model)
        self.context.caches.pop(batch[0].id, None)
        if batch[0].start == 0 or not self.spec.has_state:  # state cannot be rewound to the start of the step
            with tracer.tracing():
                self._run_step(batch, [-1], unfused=True, upload=Upload(self.model.home.device))
        return tracer.explain(self.group)

    @torch.inference_mode()
    def encode_images(self, inputs: dict[str, Any], adapter: int = 0) -> EncodedImages:
        assert self.model.image_encoder
        self.context.adapters.begin_pass(Selection((adapter,)))
        return self.model.image_encoder.encode(inputs)

    def pass_of(self, adapter: int) -> int:
        """Adapters that may share a pass get the same number."""
        return adapter if adapter in self.slots_apart else 0

    def _keep_state_of(self, sequence_ids: set[int]) -> None:
        caches = self.context.caches
        for sequence_id in caches.keys() - sequence_ids:
            del caches[sequence_id]

    def _run_step(
        self,
        batch: list[ScheduledSequence],
        rows: list[int],
        unfused: bool,
        upload: Upload,
        last_tokens: Tensor | None = None,
    ) -> Tensor:
        self.stage.hidden_states = []
        *earlier_passes, last_pass = self._passes(batch)
        for sequences in earlier_passes:
            self._run_pass(sequences, None, unfused, upload, last_tokens)
        has_all_rows = len(rows) == sum(len(scheduled.tokens) for scheduled in batch)
        return self._run_pass(last_pass, ALL_ROWS if has_all_rows else rows, unfused, upload, last_tokens)

    def _passes(self, batch: list[ScheduledSequence]) -> Iterator[list[ScheduledSequence]]:
        """Text is packed into one pass. Images and some adapters take passes of their own, as does the general path."""
        if self.spec.general_reason:
            yield from ([chunk] for scheduled in batch for chunk in self._general_chunks(scheduled))
            return
        for (has_images, _), sequences in groupby(batch, key=self._pass_key):
            if has_images:
                yield from ([scheduled] for scheduled in sequences)
            else:
                yield list(sequences)

    def _pass_key(self, scheduled: ScheduledSequence) -> tuple[bool, int]:
        return scheduled.images is not None, self.pass_of(scheduled.adapter)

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

    def _run_pass(
        self,
        batch: list[ScheduledSequence],
        rows: list[int] | slice | None,
        unfused: bool,
        upload: Upload,
        last_tokens: Tensor | None,
    ) -> Tensor:
        num_tokens = sum(len(scheduled.tokens) for scheduled in batch)
        prefetcher = self.model.prefetcher
        if prefetcher and num_tokens >= prefetcher.min_tokens:
            unfused = True  # only unfused layers bring their offloaded weights to the GPU
        if batch[0].images and (batch[0].images.two_way_masks or batch[0].position_ids):
            unfused = True  # a fused block is causal, and rotates by one position
        return self.stage.run(batch, self.stage.upload_inputs(batch, rows, upload, last_tokens), unfused)
