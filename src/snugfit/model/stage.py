"""One rank's stage of the pipeline: transformers' forward, with the placed blocks, tables and output layer in it."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from snugfit.architectures.mixers import cache_keyword, new_cache
from snugfit.architectures.stubs import BlockList, Stub, first_output
from snugfit.distributed.group import ProcessGroup
from snugfit.kernels.transfers import Upload
from snugfit.model.adapters.selection import Selection
from snugfit.model.blocks import PlacedBlock, advance_cache
from snugfit.model.devices import to_device
from snugfit.model.forward_context import ScheduledSequence
from snugfit.model.handover import Handover, hidden_states_of, skip_block
from snugfit.model.hoisting import Hoister
from snugfit.model.image_inputs import image_token_id
from snugfit.model.pass_inputs import PassInputs, upload_inputs
from snugfit.model.placed import PlacedModel
from snugfit.model.rotary import modules_with_dynamic_rope, switch_rope_per_sequence
from snugfit.model.vision import language_model_of


class Stage:
    """Every stage runs all the code around the blocks. The first looks the tokens up, and makes the logits."""

    def __init__(self, placed: PlacedModel, group: ProcessGroup) -> None:
        self.placed = placed
        self.group = group
        self.spec = placed.spec
        self.context = placed.context
        self.home = placed.home
        meta_model = placed.meta_model

        self.hoister = Hoister(self.home.device)
        loaded: dict[str, Any] = {name: partial(self._look_up, name) for name in meta_model.outer_tables}
        for name, table in placed.tables.items():
            if getattr(table, "device", None) != self.home.device:
                loaded[name] = self.hoister.wrap(loaded[name])
        head = Stub(self._run_head, meta_model.model.get_submodule(meta_model.head_name))
        vars(head)["weight"] = self.home.weight_view(meta_model.head_name)
        self.model = self.home.model_without_blocks(loaded=loaded | {meta_model.head_name: head})
        stubs = [Stub(self._block_function(index), block) for index, block in enumerate(meta_model.blocks)]
        self.model.set_submodule(meta_model.blocks_name, BlockList(stubs))
        if self.spec.long_rope_threshold:
            for root in (self.model, *(block.module for block in placed.blocks)):
                switch_rope_per_sequence(root, self.spec.long_rope_threshold, self._spans)
        for module in modules_with_dynamic_rope(self.model):
            module.forward = self.hoister.wrap(module.forward)
        if self.spec.vision_modules:
            language_model_of(self.model, meta_model).register_forward_pre_hook(self._add_images, with_kwargs=True)
        # An image's tokens are negative in a batch. Their embeddings are replaced later, except with cross-attention.
        has_cross_attention = self.spec.vision and self.spec.vision.has_cross_attention
        self._image_id = image_token_id(meta_model) if has_cross_attention else 0

        self.hidden_states: list[Tensor] = []  # the inputs of the output layer, from each pass of a step
        self._has_named_adapters = any(adapter.slot for adapter in meta_model.adapters)
        self._step_adapters = Selection()  # of the tokens of `hidden_states`
        self._cache_keyword = cache_keyword(self.model)
        self._rows: Tensor | slice | None = None
        self._handover = Handover()
        self._received: Tensor | None = None  # the hidden states from the stage before
        self._outgoing: Tensor | None = None  # those for the stage after
        attentions = [attention for block in placed.blocks for attention in block.attentions]
        at_home = [attention for attention in attentions if attention.cache.keys.device == self.home.device]
        self._page_tables = {attention.is_sliding for attention in at_home}

    def upload_inputs(
        self,
        batch: list[ScheduledSequence],
        rows: list[int] | slice | None,
        upload: Upload,
        last_tokens: Tensor | None = None,
    ) -> PassInputs:
        """`rows` are of `hidden_states`. Only rank 0 has `last_tokens`."""
        page_tables = self._page_tables if batch else ()
        inputs = upload_inputs(batch, rows, page_tables, self._image_id, upload, last_tokens, self._has_named_adapters)
        if self.group.tp_size > 1 and any(scheduled.token_row is not None for scheduled in batch):
            input_ids = self.group.broadcast_from_driver(inputs.input_ids.to(self.group.device))
            return replace(inputs, input_ids=input_ids.to(self.home.device))
        return inputs

    def run(self, batch: list[ScheduledSequence], pass_inputs: PassInputs, unfused: bool = False) -> Tensor:
        """Runs one pass, and returns the logits at its rows."""
        self.context.begin(batch, unfused)
        self.context.adapters.begin_pass(pass_inputs.adapters)
        for is_sliding, metadata in pass_inputs.metadata.items():
            self.context.set_metadata(self.home.device, is_sliding, metadata)
        self._rows = pass_inputs.rows
        self._handover = Handover()
        self._received = None
        self._outgoing = None
        inputs: dict[str, Any] = {"input_ids": pass_inputs.input_ids}
        if not batch:
            return self.model(**inputs, use_cache=False).logits[0]
        if not self.spec.general_reason:
            return self.model(**inputs, position_ids=pass_inputs.position_ids, use_cache=False).logits[0]

        (scheduled,) = batch
        if scheduled.position_ids or self.spec.needs_position_ids:
            inputs["position_ids"] = pass_inputs.position_ids
        inputs[self._cache_keyword] = self.context.caches[scheduled.id] if scheduled.start else new_cache(self.model)
        output = self.model(**inputs, use_cache=True)
        self.context.caches[scheduled.id] = output[self._cache_keyword]
        return output.logits[0]

    def _spans(self) -> list[tuple[int, int]]:
        return [(len(scheduled.tokens), scheduled.seq_len) for scheduled in self.context.batch]

    def _look_up(self, name: str, ids: Tensor) -> Tensor:
        """Each tensor-parallel rank has some rows, and gives zeros for the others. Later stages are sent the sum."""
        group = self.group
        if group.world_size == 1:
            return self.placed.tables[name](ids)
        num_rows, width = self.placed.meta_model.entries[f"{name}.weight"].shape
        if group.pp_rank == 0:
            local_rows = self.placed.costs.shard_plan.vocab(num_rows)
            is_local = (ids >= local_rows.start) & (ids < local_rows.stop)
            rows = self.placed.tables[name]((ids - local_rows.start) * is_local).to(ids.device, torch.float32)
            rows = rows.masked_fill(~is_local[..., None], 0)
            if group.tp_size > 1:
                rows = group.all_reduce(rows.to(group.device))
        else:
            rows = self._receive((*ids.shape, width))
        if group.pp_rank < group.pp_size - 1:
            group.send_to_next_stage(rows.to(group.device))
        return rows

    def _add_images(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        images = self.context.batch[0].images if self.context.batch else None
        if not images:
            return None
        arguments = to_device(images.arguments, self.home.device, self.home.dtype)
        if "inputs_embeds" in arguments:
            arguments["inputs_embeds"] = arguments["inputs_embeds"].clone()  # a fused block changes its input
        return args, kwargs | arguments

    def _run_head(self, hidden: Tensor) -> Tensor:
        self._send()
        adapters = self.context.adapters
        if self.context.batch:
            is_first_pass = not self.hidden_states
            self._step_adapters = adapters.selection if is_first_pass else self._step_adapters.then(adapters.selection)
            self.hidden_states.append(hidden.flatten(0, -2))
        head = self.placed.head
        if head is None or self._rows is None:
            return hidden.new_zeros(1, 0, self.placed.meta_model.entries[self._head_weight].shape[0])
        if len(self.hidden_states) > 1:
            self.hidden_states = [torch.cat(self.hidden_states)]
        (hidden,) = self.hidden_states
        adapters.selection = self._step_adapters.at(self._rows)
        return head(hidden[self._rows].to(self.home.dtype)).float()[None]

    @property
    def _head_weight(self) -> str:
        return f"{self.placed.meta_model.head_name}.weight"

    def _block_function(self, index: int) -> Callable[..., Any]:
        local = self.placed.costs.blocks
        if index in local:
            return partial(self._run_block, self.placed.blocks[index - local.start])
        # The first stage has the head, so the last stage sends back to it.
        replayed = range(local.start) or range(local.stop, self.spec.num_layers)
        return partial(self._pass_remote_block, index, index in replayed)

    def _run_block(self, block: PlacedBlock, /, *args: Any, **kwargs: Any) -> Any:
        batch = self.context.batch
        if not batch:
            return skip_block(self.spec.blocks[block.index], *args, **kwargs)
        is_last = block is self.placed.blocks[-1]
        output = block.run(args, kwargs)

        if self.group.pp_size > 1:
            self._handover = self._handover.after(block.index, self.spec, args, kwargs, output)
            self._outgoing = first_output(output).clone()
        # Between the blocks of a chained model no code runs, so the hidden states need not come home.
        if block.is_at_home or (self.spec.is_chained and not is_last and not batch[0].images):
            return output
        return to_device(output, self.home.device, self.home.dtype)

    def _pass_remote_block(self, index: int, is_replayed: bool, /, *args: Any, **kwargs: Any) -> Any:
        """The first block that is replayed waits for the results of the stage before."""
        block = self.spec.blocks[index]
        batch = self.context.batch
        if index >= self.placed.costs.blocks.stop:
            self._send()
        if batch and self.spec.general_reason:
            advance_cache(index, args, kwargs, len(batch[0].tokens))
        if not (batch and is_replayed):
            return skip_block(block, *args, **kwargs)
        if self._received is None:
            received = self._receive(hidden_states_of(args, kwargs).shape)
            self._received = to_device(received, self.home.device, self.home.dtype)
            if self.group.pp_rank > 0:
                self._outgoing = self._received
            if self.spec.hands_on:
                self._handover = Handover.from_bytes(self.group.recv_bytes_from_previous_stage(), like=self._received)
        # The code between blocks may change it in place.
        hidden = self._received if self.spec.is_chained else self._received.clone()
        return self._handover.replay(index, block, hidden, args, kwargs)

    def _send(self) -> None:
        """Waits until the model has passed this stage's blocks, as it may skip the last of them."""
        if self._outgoing is None:
            return
        self.group.send_to_next_stage(to_device(self._outgoing, self.group.device, torch.float32))
        self._outgoing = None
        if self.spec.hands_on:
            self.group.send_bytes_to_next_stage(self._handover.to_bytes())

    def _receive(self, shape: tuple[int, ...]) -> Tensor:
        return self.group.recv_from_previous_stage(torch.empty(shape, dtype=torch.float32, device=self.group.device))
