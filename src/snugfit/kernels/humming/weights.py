"""Weights in humming's layout, which only its matmul can read."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from humming.forward import humming_forward
from humming.schema import HummingInputSchema
from humming.transform import prepare_layer_config, transform_humming_tensors
from torch import Tensor

from snugfit.kernels.humming.schemas import weight_schema, weight_tensors
from snugfit.kernels.triton.experts import Routing
from snugfit.kernels.triton.operands import Operand
from snugfit.weights import Weight

_DENSE = json.dumps({"gemm_type": "dense"})
_GROUPED = json.dumps({"gemm_type": "grouped_contiguous"})


class Repacked:
    """A copy of one matrix, or of the same layer of every expert. It keeps no reference to their codes."""

    needs_sorting = True

    def __init__(
        self,
        operands: Sequence[Operand],
        inputs: HummingInputSchema | None,
        dtype: torch.dtype,
        locks: Tensor,
        is_stacked: bool,
    ) -> None:
        first = operands[0]
        self.layout = first.layout
        self.order = first.lookup if first.layout.is_sorted else None
        self.dtype = dtype
        self.locks = locks
        options = {
            "shape_n": self.layout.rows,
            "shape_k": self.layout.columns,
            "weight_schema": weight_schema(first, dtype),
            "input_schema": inputs,
            "pad_n_to_multiple": 256,
            "pad_k_to_multiple": 128,
            "torch_dtype": dtype,
            "device": locks.device,
        }
        dense_config = prepare_layer_config(**options)
        if not is_stacked:
            self.config = dense_config
            self.tensors = transform_humming_tensors(dense_config, weight_tensors(first, dtype))
            return

        # One expert at a time, since the transform makes several copies of what it is given.
        self.config = prepare_layer_config(**options, num_experts=len(operands))
        self.tensors = {}
        for index, operand in enumerate(operands):
            for name, tensor in transform_humming_tensors(dense_config, weight_tensors(operand, dtype)).items():
                if name not in self.tensors:
                    self.tensors[name] = tensor.new_empty(len(operands), *tensor.shape)
                self.tensors[name][index] = tensor
        if "weight_scale_2" in self.tensors:
            self.tensors["weight_scale_2"].squeeze_(1)

    def product(self, x: Tensor, expert: int | None = None) -> Tensor:
        """Returns x [tokens, columns] times the transposed matrix, or that of one expert."""
        if expert is not None:
            is_later = torch.arange(self.config.num_experts + 1, device=x.device) > expert
            return self._grouped(x.contiguous(), expert_starts=is_later * len(x))
        x = x.contiguous() if self.order is None else x.index_select(1, self.order)
        with torch.cuda.device_of(x):
            return humming_forward(self.config, x, **self.tensors, locks=self.locks, compute_config=_DENSE)

    def multiply(self, x: Tensor, routing: Routing) -> Tensor:
        """As `Stack.multiply`."""
        choices = routing.sorted_choices
        assert choices is not None
        assert routing.expert_starts is not None
        rows = x.index_select(0, choices // (len(choices) // len(x)))
        out = self._grouped(rows, routing.expert_starts)
        return torch.empty_like(out).index_copy_(0, choices, out)

    def _grouped(self, x: Tensor, expert_starts: Tensor) -> Tensor:
        """Rows past the last expert's stay zero."""
        with torch.cuda.device_of(x):
            return humming_forward(
                self.config,
                x,
                **self.tensors,
                outputs=x.new_zeros(len(x), self.layout.rows),
                expert_layout=expert_starts,
                locks=self.locks,
                compute_config=_GROUPED,
            )


@dataclass(frozen=True, eq=False)
class RepackedWeight(Weight):
    """Some rows of a repacked matrix, or one expert's, for the layer that held them."""

    repacked: Repacked
    outputs: range
    expert: int | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.outputs), self.repacked.layout.columns

    @property
    def tensors(self) -> list[Tensor]:
        """They are shared with the other parts."""
        return list(self.repacked.tensors.values())

    def product(self, x: Tensor) -> Tensor:
        return self.repacked.product(x, self.expert)[:, self.outputs.start : self.outputs.stop].contiguous()

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The product with the identity, so the values are only as exact as 16 bits."""
        identity = torch.eye(self.shape[1], dtype=self.repacked.dtype, device=self.repacked.locks.device)
        return self.product(identity).T.to(dtype, memory_format=torch.contiguous_format)
