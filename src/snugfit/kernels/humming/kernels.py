"""The Triton kernels, with humming's matmul for every weight that it takes and multiplies rightly."""

from collections.abc import Sequence
from functools import partial

import torch
from humming.ops import get_stream_k_locks_numel
from torch import Tensor

from snugfit.kernels import reference
from snugfit.kernels.checks import PROBE_TOKENS, does_not_run, fault_of, probe
from snugfit.kernels.humming import schemas
from snugfit.kernels.humming.weights import Repacked, RepackedWeight
from snugfit.kernels.triton.experts import Routing
from snugfit.kernels.triton.kernels import TritonKernels
from snugfit.kernels.triton.layers import TritonExperts, TritonLinear
from snugfit.utils.slow_path_log import SlowPathLog


class HummingKernels(TritonKernels):
    name = "humming"

    def __init__(self, dtype: torch.dtype, slow_paths: SlowPathLog | None = None) -> None:
        super().__init__(dtype, slow_paths)
        self.verdicts: dict[object, bool] = {}  # for each form of weight that has been tried
        self._locks: dict[torch.device, Tensor] = {}  # launches on one stream can share them

    def finish_linear(self, layer: TritonLinear) -> None:
        repacked = self._repack([layer], is_stacked=False)
        if repacked is None:
            super().finish_linear(layer)
            return
        _hand_over(layer, RepackedWeight(repacked, range(layer.stored.shape[0])))
        for part, rows in layer.parts:
            _hand_over(part, RepackedWeight(repacked, rows))

    def finish_experts(self, experts: TritonExperts) -> None:
        for index, layers in enumerate(experts.layers):
            repacked = self._repack(layers, is_stacked=True)
            if repacked is None:
                continue
            experts.stacks[index] = repacked
            for expert, layer in enumerate(layers):
                _hand_over(layer, RepackedWeight(repacked, range(layer.stored.shape[0]), expert))

    def _repack(self, layers: Sequence[TritonLinear], is_stacked: bool) -> Repacked | None:
        """Returns a checked copy, or reports why there is none. The layers are left as they are."""
        first = layers[0]
        if first.operand is None:
            return None
        form = (first.operand.layout, first.operand.zeros is None, first.input_format, is_stacked, len(layers))
        if self.verdicts.get(form) is False:
            return None
        obstacle = schemas.obstacle(first.operand.layout, is_stacked)
        if obstacle:
            self.slow_paths.report(f"Some layers take Triton's matmul: {obstacle}.")
            return None

        # Every weight is checked, and the first of its form at every size.
        token_counts = PROBE_TOKENS[:1] if form in self.verdicts else PROBE_TOKENS
        try:
            with torch.cuda.device_of(first.operand.codes):
                repacked = self._copy(layers, is_stacked)
                faults = (self._fault(repacked, layers, tokens) for tokens in token_counts)
                fault = next(filter(None, faults), None)
        except torch.OutOfMemoryError:
            self.slow_paths.report("Some layers take Triton's matmul: there was no memory to repack them for humming.")
            return None
        except Exception as failure:  # no CUDA compiler, for one
            fault = does_not_run(failure)
        self.verdicts[form] = fault is None
        if fault is None:
            return repacked
        self.slow_paths.report(f"The GPU kernel for {first.label} from humming {fault}. Triton's takes its place.")
        return None

    def _copy(self, layers: Sequence[TritonLinear], is_stacked: bool) -> Repacked:
        operands = [layer.operand for layer in layers if layer.operand]
        device = operands[0].codes.device
        input_format = layers[0].input_format
        inputs = None
        if input_format and all(layer.input_format == input_format for layer in layers):
            weight = schemas.weight_schema(operands[0], self.dtype)
            inputs = schemas.input_schema(input_format, weight, self.dtype, device, is_stacked)
        if input_format and inputs is None:
            self.slow_paths.report("Some layers use no 8-bit tensor cores: humming has none for them on this GPU.")
        if device not in self._locks:
            self._locks[device] = torch.zeros(get_stream_k_locks_numel(device), dtype=torch.int32, device=device)
        return Repacked(operands, inputs, self.dtype, self._locks[device], is_stacked)

    def _fault(self, repacked: Repacked, layers: Sequence[TritonLinear], tokens: int) -> str | None:
        """Each expert gets a token, and the rest are dealt out in turn."""
        count = len(layers)
        x = probe((max(tokens, count), repacked.layout.columns), self.dtype, repacked.locks.device)
        expected = x.new_empty(len(x), repacked.layout.rows)
        for index, layer in enumerate(layers):
            expected[index::count] = reference.Linear(layer.stored, None)(x[index::count])
        if not expected.isfinite().all():  # the model's fault, which is reported when it runs
            return None
        if not repacked.config.num_experts:
            return fault_of(partial(repacked.product, x), expected)
        topk_ids = torch.arange(len(x), device=x.device)[:, None] % count
        return fault_of(partial(repacked.multiply, x, Routing(topk_ids, count, allow_gemv=False)), expected)


def _hand_over(layer: TritonLinear, weight: RepackedWeight) -> None:
    """The layer drops its weight, so that the memory of the copy is given back."""
    layer.set_weight(weight)
    layer.product = weight.product
