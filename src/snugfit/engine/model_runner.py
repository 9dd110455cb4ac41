"""Runs one rank's shard of a model over its paged KV cache: scheduled sequences in, logits out."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from snugfit.architectures.experts import Experts, mlp_of
from snugfit.architectures.meta_model import MetaModel
from snugfit.config.constants import MAX_CAPTURED_BATCH, pages_for
from snugfit.distributed.group import ProcessGroup
from snugfit.engine.block_inputs import cos_sin_per_block, distinct_tensors, metadata_per_block
from snugfit.engine.cuda_graphs import CudaGraphs
from snugfit.engine.non_finite import NonFiniteTracer
from snugfit.engine.sequence import ScheduledSequence
from snugfit.kernels.interface import BatchMetadata
from snugfit.model.attention import PagedSequences
from snugfit.model.devices import to_device
from snugfit.model.placed import PlacedModel, PlacedModule
from snugfit.model.vision import IMAGE_TOKEN, image_features
from snugfit.planner.planner import Placement
from snugfit.planner.slow_paths import cuda_graphs_obstacle
from snugfit.utils.slow_path_log import SlowPathLog


class ModelRunner:
    """With several ranks, each makes the same calls in the same order. Only rank 0 has images, and gets logits.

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
        self.cache_size = costs.cache_size
        self.sliding_pages_per_seq = costs.sliding_pages
        self.prefix_caching_obstacle = costs.prefix_caching_obstacle
        self.shard_plan = costs.shard_plan
        first_stage = placement.ranks[: group.tp_size]
        self.vocab_shard_sizes = [len(device_map.costs.shard_plan.vocab) for device_map in first_stage]

        config = meta_model.config
        self.vocab_size: int = config.vocab_size
        self.hidden_size: int = config.hidden_size
        self.embedding_multiplier = getattr(config, "embedding_multiplier", 1.0)
        self.logits_scaling = getattr(config, "logits_scaling", None)
        self.logit_softcap = None
        if not meta_model.family.has_vision_encoder:  # transformers leaves it out where Gemma 3 has a vision encoder
            self.logit_softcap = getattr(config, "final_logit_softcapping", None)

        self.model = PlacedModel(meta_model, self.device_map, placement.config, self.slow_paths, exit_stack)
        self.long_rope_threshold = self.model.rotary.long_rope_threshold
        self.graphs = None if cuda_graphs_obstacle(placement) else self._make_cuda_graphs()
        self._hidden_states = torch.empty(0, device="cpu")  # of the last step, before the final norm
        if group.tp_size > 1:
            for block in self.model.blocks:
                block.module.self_attn.register_forward_hook(self._all_reduce_output)
                mlp_of(block.module).register_forward_hook(self._all_reduce_output)

    @property
    def kernels_name(self) -> str:
        """The kernels of the last block, which is on the fastest device."""
        loader = self.model.blocks[-1].loader
        return loader.kernels.name

    @property
    def head_is_on_gpu(self) -> bool:
        head = self.model.head
        return head is not None and head.loader.device.type != "cpu"

    @torch.inference_mode()
    def forward(self, batch: list[ScheduledSequence], rows: list[int], features: Tensor | None = None) -> Tensor:
        """Runs a step, and returns float32 logits at `rows`. `features` has a row for each image token of the batch."""
        self._run_model(batch, features, unfused=False)
        return self._compute_logits(rows)

    @torch.inference_mode()
    def logits(self, rows: list[int]) -> Tensor:
        """Returns the logits at further rows of the last step."""
        return self._compute_logits(rows)

    @torch.inference_mode()
    def explain_non_finite(self, batch: list[ScheduledSequence], features: Tensor | None = None) -> str:
        """Runs a step again, unfused, and returns a message that names the first layer to give NaN or infinity."""
        tracer = NonFiniteTracer(self.meta_model, self.model)
        with tracer.tracing():
            self._run_model(batch, features, unfused=True)
            self._compute_logits([-1])
        return tracer.explain(self.group)

    @torch.inference_mode()
    def encode_images(self, pixel_values: Tensor, image_sizes: Tensor | None) -> list[Tensor]:
        vision_encoder = self.model.vision_encoder
        assert vision_encoder
        return image_features(vision_encoder.module, vision_encoder.to_device(pixel_values), image_sizes)

    def _make_cuda_graphs(self) -> CudaGraphs | None:
        loader = self.model.blocks[0].loader
        if not loader.kernels.can_replay:
            return None
        for block in self.model.blocks:
            if any(isinstance(module, Experts) and not module.fused for module in block.module.modules()):
                self.slow_paths.report("Decoding runs without CUDA graphs: the experts run one by one.")
                return None
        return CudaGraphs(loader.device, lambda: loader.kernels.can_replay, self.slow_paths)

    def _run_model(self, batch: list[ScheduledSequence], features: Tensor | None, unfused: bool) -> None:
        """Leaves the step's hidden states for `_compute_logits`."""
        tokens = [token for scheduled in batch for token in scheduled.tokens]
        if self.model.embedding:
            hidden = self._embed(self.model.embedding, tokens, features)
        else:
            hidden = self._recv_hidden_states(len(tokens))

        hidden = self._run_stage(hidden, batch, unfused)

        if self.group.pp_size > 1:
            self.group.send_to_next_stage(to_device(hidden, self.group.device, torch.float32))
            if self.model.head:  # the first stage has the head, and the last stage sends back to it
                hidden = self._recv_hidden_states(len(tokens))
        self._hidden_states = hidden[0]

    def _embed(self, embedding: PlacedModule, tokens: list[int], features: Tensor | None) -> Tensor:
        """Each tensor-parallel rank embeds the tokens in its shard of the vocabulary, and gives zeros for the rest."""
        local_vocab = self.shard_plan.vocab
        local_ids = [token - local_vocab.start if token in local_vocab else 0 for token in tokens]
        input_ids = torch.tensor([local_ids], device=embedding.loader.device)
        hidden = embedding.to_device(embedding.module(input_ids))

        masked_rows = [row for row, token in enumerate(tokens) if token not in local_vocab]
        if masked_rows:
            hidden[0, masked_rows] = 0
        if features is not None:
            image_rows = [row for row, token in enumerate(tokens) if token == IMAGE_TOKEN]
            hidden[0, image_rows] = embedding.to_device(features)
        if self.group.tp_size > 1:
            hidden = self._all_reduce(hidden)
        return hidden * self.embedding_multiplier

    def _run_stage(self, hidden: Tensor, batch: list[ScheduledSequence], unfused: bool) -> Tensor:
        """Runs this rank's blocks, through a CUDA graph if the step is a small enough decode."""
        blocks = self.model.blocks
        num_tokens = hidden.shape[1]
        prefetcher = self.model.prefetcher
        if prefetcher and num_tokens >= prefetcher.min_tokens:
            unfused = True  # only unfused layers bring their offloaded weights to the GPU

        is_decode = num_tokens == len(batch)
        graphs = None
        min_pages = 0
        if self.graphs and is_decode and not unfused and len(batch) <= MAX_CAPTURED_BATCH:
            graphs = self.graphs
            min_pages = pages_for(self.cache_size.max_model_len)  # a graph's page table cannot change its shape

        cos_sin = cos_sin_per_block(blocks, self.model.rotary, batch)
        metadata = metadata_per_block(blocks, batch, min_pages)
        hidden = blocks[0].to_device(hidden)
        if not graphs:
            return self._run_blocks(hidden, cos_sin, metadata, unfused)
        graph_inputs = [hidden, *distinct_tensors(cos_sin, metadata)]
        return graphs.run(len(batch), graph_inputs, partial(self._run_blocks, hidden, cos_sin, metadata, unfused))

    def _run_blocks(self, hidden: Tensor, cos_sin: list[Any], metadata: list[BatchMetadata], unfused: bool) -> Tensor:
        for block, block_cos_sin, block_metadata in zip(self.model.blocks, cos_sin, metadata, strict=True):
            module = block.module if unfused else block.fast
            hidden = module(
                block.to_device(hidden),
                position_embeddings=block_cos_sin,
                attention_mask=None,
                sequences=PagedSequences(block.loader.kernels, block.cache, block_metadata),
            )
        return hidden

    def _compute_logits(self, rows: list[int]) -> Tensor:
        norm = self.model.norm
        head = self.model.head
        if not (norm and head):  # a later pipeline stage
            return self._hidden_states[:0]
        logits = head(norm(self._hidden_states[rows])).float()
        if self.group.tp_size > 1:
            logits = to_device(logits, self.group.device, torch.float32)
            logits = self.group.all_gather_columns(logits, self.vocab_shard_sizes)
        if self.logit_softcap:
            logits.div_(self.logit_softcap).tanh_().mul_(self.logit_softcap)
        if self.logits_scaling:
            logits.div_(self.logits_scaling)
        return logits

    def _recv_hidden_states(self, num_tokens: int) -> Tensor:
        buffer = torch.empty((1, num_tokens, self.hidden_size), dtype=torch.float32, device=self.group.device)
        return self.group.recv_from_previous_stage(buffer)

    def _all_reduce(self, tensor: Tensor) -> Tensor:
        """Sums on the group's device and in one dtype, since another rank may have offloaded this layer."""
        device = self.group.device
        dtype = self.model.dtype
        if dtype is None:
            dtype = torch.float32 if device.type == "cpu" else self.meta_model.dtype
        total = self.group.all_reduce(to_device(tensor, device, dtype))
        return to_device(total, tensor.device, tensor.dtype)

    def _all_reduce_output(self, module: nn.Module, inputs: Any, output: Any) -> Any:
        """The forward hook that sums the partial outputs of a tensor-parallel attention or MLP."""
        if isinstance(output, tuple):
            return (self._all_reduce(output[0]), *output[1:])
        return self._all_reduce(output)
