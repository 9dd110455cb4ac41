"""The peak memory of a job: what stays resident, and its largest phase. docs/long-runs.md lists the terms."""

import sys
from functools import cached_property
from math import prod
from typing import NamedTuple

import torch

from snugfit.checkpoint.header import HeldTensor
from snugfit.compression.calibration.backward import BACKWARD_SEQ_LEN, LOGIT_ROWS
from snugfit.compression.calibration_data import TextGenerator
from snugfit.compression.workload import SublayerSize, Workload
from snugfit.config.constants import CUBLAS_WORKSPACES, CUDA_CONTEXT, FLOAT32_BYTES, GPU_SLACK, MIB, chunk_elements
from snugfit.data.windows import MultimodalWindow
from snugfit.evaluation.verification.answers import answering_placement
from snugfit.evaluation.verification.measure import verification_rows
from snugfit.model.layerwise import batch_tokens
from snugfit.planner.budgets import CPU, Budget
from snugfit.planner.costs import PER_TOKENIZER_BYTE
from snugfit.planner.counting import built_inventory, tokenizer_bytes
from snugfit.planner.inventory import Inventory
from snugfit.quantization.row_feedback import MAX_FEEDBACK_ROWS
from snugfit.quantization.solver import CPU_ELEMENTS, GPU_ELEMENTS
from snugfit.utils.machine import resident_memory
from snugfit.utils.units import ceil_div

_CUDA_ON_HOST = 1536 * MIB
_CODE_AND_HEAP = 56 * MIB  # library code that the run touches, and freed memory that the allocator keeps
_PER_THREAD = 4 * MIB
_PER_TENSOR = 4096  # the Python objects that describe a tensor, in the output and in verification
_PER_ROUTED_TOKEN = 24  # the router's choice of one expert for one token
_MIN_IMAGE_DECODING = 160 * MIB
_MODELS_AT_ONCE = 3  # in verification: the result, its source, and the source again for transformers' own forward
_MAX_SCAN_CHUNK = 256  # tokens that a mixer may pad a window to a multiple of
_MAX_SCORE_ROWS = 512  # the queries whose attention scores are counted as held at once


class Memory(NamedTuple):
    host: int
    gpu: int


class MemoryCost:
    """Every term is in bytes."""

    def __init__(self, workload: Workload, peak_so_far: int) -> None:
        self.workload = workload
        self.job = workload.job
        self.source = workload.source
        self.peak_so_far = peak_so_far

    def peak(self, text_generator: TextGenerator | None) -> Memory:
        workload = self.workload
        # The phases run one after another, on the device.
        largest_phase = max(
            max(map(self._calibration, workload.distinct_sublayers), default=0),
            self._rounding(),
            self._backward_pass(),
            self._verification(),
            self._vision_encoder(),
            self._text_generation(text_generator),
        )
        on_device = largest_phase + _MODELS_AT_ONCE * workload.other_weight_bytes

        stream_bytes = FLOAT32_BYTES * workload.hidden_size + workload.activations.handed_on  # for each token
        verification_streams = 3 * workload.verification_tokens * stream_bytes
        routing = workload.local_tokens * workload.top_k * _PER_ROUTED_TOKEN
        runtime = _CODE_AND_HEAP + _PER_THREAD * torch.get_num_threads()
        baseline = self._resident + verification_streams + routing + runtime
        answering = max(self._answering, self._tokenizer())  # these are always on the host

        if workload.on_cpu:
            host = int(baseline + max(on_device, answering))
            gpu = 0
        else:
            host = baseline + _CUDA_ON_HOST + max(self._staging() + self._image_decoding, answering)
            gpu = int(CUDA_CONTEXT + CUBLAS_WORKSPACES + GPU_SLACK * on_device)
        return Memory(host=max(self.peak_so_far, host), gpu=gpu)

    # The phases.

    def _calibration(self, sublayer: SublayerSize) -> float:
        """The largest of three stages: accumulating a Hessian, solving a layer, and tracing a whole block."""
        workload = self.workload
        if not self.job.needs_text:
            return 0

        # The Hessians and cross terms, of the input projections and of the output projection.
        input_statistics = 0
        output_statistics = 0
        if workload.method.uses_gptq:
            target_size = workload.hidden_size if self.source.spec.is_chained else sublayer.intermediate_size
            input_statistics = 3 * FLOAT32_BYTES * sublayer.input_size**2
            output_statistics = FLOAT32_BYTES * sublayer.intermediate_size * (sublayer.intermediate_size + target_size)

        source_weights = self._source_weights(sublayer)
        quantized_weights = sublayer.num_weights * workload.bytes_per_weight
        accumulating = source_weights + quantized_weights + self._activations(sublayer, workload.local_lengths)

        largest_layer = source_weights * sublayer.largest_matrix / sublayer.num_weights
        if workload.smooths:
            largest_layer *= 2
        solver_elements = min(sublayer.largest_matrix, CPU_ELEMENTS if workload.on_cpu else GPU_ELEMENTS)
        solving = 2 * quantized_weights + largest_layer + 7 * FLOAT32_BYTES * solver_elements
        if workload.method.high_effort:  # its slices of rows are larger, and have a Hessian of their own
            rows = min(MAX_FEEDBACK_ROWS, max(sublayer.projected_size, workload.hidden_size))
            columns = max(sublayer.input_size, sublayer.intermediate_size)
            slice_elements = min(sublayer.largest_matrix, rows * columns)
            solving += FLOAT32_BYTES * (7 * max(0, slice_elements - solver_elements) + 4 * rows**2)

        largest_block = max(sum(map(self._source_weights, set(block))) for block in workload.blocks)
        tracing = largest_block + self._activations(sublayer, self.job.lengths)

        return max(output_statistics + accumulating, max(input_statistics, output_statistics) + solving, tracing)

    def _rounding(self) -> float:
        """Rounding to nearest holds one whole layer, and copies of its result as that is joined and written."""
        layers = self.job.layers
        result_per_weight = 3 * self.workload.bytes_per_weight
        largest_layer: float = 0
        for name in layers.tasks:
            entry = self.source.entries[f"{name}.weight"]
            layer = self.workload.stored_bytes(entry) + prod(entry.shape) * result_per_weight
            largest_layer = max(largest_layer, layer)
        for move in layers.plan.moves:
            if move.dtype and move.source.scheme:  # a quantized weight of the source, which is written as floats
                largest_layer = max(largest_layer, 3 * FLOAT32_BYTES * prod(move.source.shape))
        temporaries = 6 * FLOAT32_BYTES * chunk_elements(False)
        if layers.solved_head:
            solver_elements = CPU_ELEMENTS if self.workload.on_cpu else GPU_ELEMENTS
            solver_elements = min(solver_elements, prod(layers.tasks[layers.solved_head].shape))
            statistics = 2 * self.workload.embedding_size**2
            temporaries = max(temporaries, FLOAT32_BYTES * (statistics + 7 * solver_elements))
        return largest_layer + temporaries

    def _backward_pass(self) -> float:
        """For mixed precision and for output Hessians. Autograd keeps a whole block's activations."""
        workload = self.workload
        if not self.job.mixed_precision and not workload.method.high_effort:
            return 0
        lengths = workload.local_lengths
        if not self._has_images:
            lengths = [min(length, BACKWARD_SEQ_LEN) for length in lengths]

        def with_activations(sublayer: SublayerSize) -> float:
            copies = workload.top_k if sublayer.is_expert else 1.5
            return sublayer.stored_bytes + self._activations(sublayer, lengths) * copies

        largest_block = max(sum(map(with_activations, set(block))) for block in workload.blocks)
        largest_block += FLOAT32_BYTES * max(workload.output_hessian_elements)
        largest_layer = 3 * FLOAT32_BYTES * max(sublayer.largest_matrix for sublayer in workload.distinct_sublayers)
        return max(largest_block, largest_layer, self._logits(LOGIT_ROWS))

    def _verification(self) -> float:
        """One block of both models with its activations, and at the end their logits."""
        workload = self.workload
        lengths = [len(window) for window in self.job.verification_windows]

        def in_both_models(sublayer: SublayerSize) -> float:
            return sublayer.stored_bytes + sublayer.num_weights * workload.bytes_per_weight

        largest_block = max(sum(map(in_both_models, set(block))) for block in workload.blocks)
        activations = max(self._activations(sublayer, lengths) for sublayer in workload.distinct_sublayers)
        logit_rows = min(workload.verification_tokens, verification_rows(workload.vocab_size))
        peak = max(largest_block + 1.5 * activations, self._logits(logit_rows))
        if self.job.layers.request.is_gguf:  # the file's vocabulary, and the heap that decoding its blocks leaves
            peak += self._tokenizer() + 8 * FLOAT32_BYTES * chunk_elements(False)
        return peak

    def _vision_encoder(self) -> float:
        if not self._has_images:
            return 0
        spec = self.source.spec
        activations = FLOAT32_BYTES * spec.vision.encoder_elements if spec.vision else 0
        entries = [entry for name, entry in self.source.entries.items() if spec.is_vision(name)]
        weights = sum(map(self.workload.stored_bytes, entries))
        decoding = self._image_decoding if self.workload.on_cpu else 0
        return weights + decoding + activations

    def _text_generation(self, text_generator: TextGenerator | None) -> float:
        if not text_generator or not self.job.generated_size:
            return 0
        device = self.workload.ranks.device
        placement = text_generator.placement(self._inventory, self.job.generated_size.seq_len, device)
        usage = placement.ranks[0].usage[str(device)]
        engine = usage.total - usage.overhead
        if self.workload.on_cpu:
            return engine
        return engine / GPU_SLACK  # the plan has slack already, and `peak` adds it again

    @cached_property
    def _answering(self) -> int:
        """The engine that gives verification's greedy answers, with all weights on disk. It may run the source too."""
        if not self.workload.checks_answers:
            return 0
        inventories = [self._inventory]
        inventories += [self._inventory.in_scheme(scheme) for scheme in self.workload.schemes]
        sizes = []
        for inventory in inventories:
            placement = answering_placement(inventory, Budget({}, 1, sys.maxsize), self.job.out)
            usage = placement.ranks[0].usage[CPU]
            sizes.append(usage.total - usage.overhead)
        return max(sizes)

    # The smaller terms.

    def _source_weights(self, sublayer: SublayerSize) -> int:
        if self.workload.smooths:  # smoothed weights are held in float32
            return FLOAT32_BYTES * sublayer.num_weights
        return sublayer.stored_bytes

    def _activations(self, sublayer: SublayerSize, lengths: list[int]) -> float:
        """One batch of windows of these lengths, as it passes through the sublayer."""
        workload = self.workload
        longest = max(lengths, default=0)
        num_tokens = longest
        if self.source.spec.packs_windows:  # other models take one window at a time
            num_tokens = max(longest, min(sum(lengths), batch_tokens(workload.ranks.device)))

        scores = 0
        if sublayer.is_attention or (self.source.spec.general_reason and not sublayer.is_expert):
            scores = self._num_attention_scores(longest)
        if sublayer.is_attention:  # queries, keys and values are copied as they are rotated, widened and repeated
            floats_per_token = 2 * sublayer.projected_size + 6 * sublayer.intermediate_size
        else:
            copies = 4 if workload.quantizes_activations else 2
            floats_per_token = sublayer.projected_size + copies * sublayer.intermediate_size
        if workload.on_cpu:  # an input again, in int16
            floats_per_token += sublayer.intermediate_size // 2
        floats_per_token += 7 * workload.hidden_size

        dequantizing = 4 * min(sublayer.largest_matrix, chunk_elements(not workload.on_cpu))
        by_sizes = FLOAT32_BYTES * (num_tokens * floats_per_token + scores)
        return max(by_sizes, self._measured_activations(num_tokens)) + FLOAT32_BYTES * dequantizing

    def _measured_activations(self, num_tokens: int) -> int:
        """The peak of a whole block, with what it was handed and the inputs and targets that are being summed."""
        workload = self.workload
        if not self.source.spec.packs_windows:
            num_tokens = ceil_div(num_tokens, _MAX_SCAN_CHUNK) * _MAX_SCAN_CHUNK
        widest = max(sublayer.intermediate_size for sublayer in workload.distinct_sublayers)
        held_floats = widest + 3 * workload.hidden_size + workload.experts_output_size
        held = FLOAT32_BYTES * held_floats + 2 * workload.activations.handed_on
        peak = workload.activations.peak(num_tokens, num_keys=num_tokens)
        return peak + num_tokens * held if peak else 0

    def _num_attention_scores(self, seq_len: int) -> int:
        """The floats that attention holds where no fused kernel computes it."""
        spec = self.source.spec
        attentions = {attention for block in spec.blocks for attention in block.attentions}
        if spec.general_reason:
            rows = seq_len
        elif any(found.softcap or found.has_sinks or seq_len > (found.reach or seq_len) for found in attentions):
            rows = min(seq_len, _MAX_SCORE_ROWS)
        else:
            return 0
        return 3 * spec.num_heads * rows * seq_len

    def _logits(self, rows: int) -> float:
        """The logits of both models for this many tokens, and their heads unless those are read in chunks."""
        source = self.source
        logits = 6 * FLOAT32_BYTES * rows * self.workload.vocab_size
        head_chunks = 2 * FLOAT32_BYTES * chunk_elements(False)
        heads = 0
        tasks = self.job.layers.tasks
        if not self.workload.on_cpu or source.embedding_name in tasks or source.head_name in tasks:
            heads = 2 * self.workload.stored_bytes(source.entries[f"{source.head_name}.weight"])
        return logits + head_chunks + heads

    def _staging(self) -> int:
        """The host's copies of the largest matrix, on its way to or from the GPU."""
        embedding = 2 * self.workload.vocab_size * self.workload.embedding_size
        layers = [FLOAT32_BYTES * sublayer.largest_matrix for sublayer in self.workload.distinct_sublayers]
        return 3 * max(embedding, *layers)

    def _tokenizer(self) -> int:
        return PER_TOKENIZER_BYTE * tokenizer_bytes(self.source.checkpoint, self.workload.vocab_size)

    @cached_property
    def _resident(self) -> int:
        """What the process holds now and will keep. Pickled weights are mapped, and count once they have been read."""
        tensors = self.source.checkpoint.tensors.values()
        mapped = sum(tensor.nbytes for tensor in tensors if isinstance(tensor, HeldTensor))
        return resident_memory() + mapped + _PER_TENSOR * len(self.job.destination.specs)

    @cached_property
    def _image_decoding(self) -> int:
        """Decoding and resizing the largest image. Reading the data did that once, so the peak so far shows it."""
        if not self._has_images:
            return 0
        return max(_MIN_IMAGE_DECODING, self.peak_so_far - resident_memory())

    @cached_property
    def _has_images(self) -> bool:
        windows = self.job.windows + self.job.verification_windows
        return any(isinstance(window, MultimodalWindow) for window in windows)

    @cached_property
    def _inventory(self) -> Inventory:
        return built_inventory(self.source)
