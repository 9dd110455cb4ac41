"""The disk that a job takes: its output, and the scratch files of the phase that has the largest."""

from snugfit.compression.workload import Workload
from snugfit.config.constants import FLOAT32_BYTES

_FLOAT16_BYTES = 2


def disk_bytes(workload: Workload) -> int:
    destination = workload.job.destination
    side_files = destination.disk_bytes - destination.tensor_bytes
    tensors = workload.output_bytes
    if workload.job.layers.request.is_gguf:  # it is put together from a whole checkpoint
        tensors *= 2
    calibration = _calibration_bytes(workload)
    backward = _backward_bytes(workload)
    if workload.method.high_effort:  # its backward pass comes after the text is embedded, and leaves its Hessians
        hessians = _FLOAT16_BYTES * sum(workload.output_hessian_elements) * workload.ranks.world_size
        embedded = 2 * sum(workload.job.lengths) * workload.hidden_size * FLOAT32_BYTES
        calibration += hessians
        backward += hessians + embedded
    scratch = max(calibration, backward, _answering_bytes(workload))
    return side_files + tensors + scratch


def _calibration_bytes(workload: Workload) -> int:
    """The hidden states of both streams: before a block, after it, and after each of its sublayers."""
    dense_sublayers = max(len({s for s in block if not s.is_expert}) for block in workload.blocks)
    num_tables = 4 + 2 * dense_sublayers
    if workload.top_k:  # the inputs and the outputs of the experts
        num_tables += 4
    floats_per_token = num_tables * workload.hidden_size
    if workload.on_cpu:  # the inputs of the output projections are kept, and not computed again
        floats_per_token += sum(s.intermediate_size for s in workload.distinct_sublayers if not s.is_expert)
    handed_on = 4 * workload.activations.handed_on  # into the block and out of it, in both streams
    return sum(workload.job.lengths) * (floats_per_token * FLOAT32_BYTES + handed_on)


def _backward_bytes(workload: Workload) -> int:
    """The hidden states before and after every block, which the backward pass reads."""
    tokens_per_rank = max(workload.backward_tokens, default=0)
    num_tables = len(workload.blocks) + 1
    token_bytes = num_tables * workload.hidden_size * FLOAT32_BYTES + (num_tables + 1) * workload.activations.handed_on
    return tokens_per_rank * workload.ranks.world_size * token_bytes


def _answering_bytes(workload: Workload) -> int:
    """For greedy answers, the engine maps floats from the checkpoint, and packed weights from a scratch file."""
    if not workload.checks_answers:
        return 0
    lm_head = workload.vocab_size * workload.embedding_size  # it is rounded to 8 bits
    packed_source = workload.source.checkpoint.nbytes if workload.source.is_quantized else 0
    return max(workload.output_bytes, packed_source) + lm_head
