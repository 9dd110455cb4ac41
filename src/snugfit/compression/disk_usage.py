"""The disk that a job takes: its output, and the scratch files of the phase that has the largest."""

from snugfit.compression.mixed_precision import SENSITIVITY_SEQ_LEN, SENSITIVITY_TOKENS
from snugfit.compression.workload import Workload
from snugfit.config.constants import FLOAT32_BYTES


def disk_bytes(workload: Workload) -> int:
    destination = workload.job.destination
    side_files = destination.disk_bytes - destination.tensor_bytes
    tensors = workload.output_bytes
    if workload.job.layers.request.is_gguf:  # it is put together from a whole checkpoint
        tensors *= 2
    scratch = max(_calibration_bytes(workload), _sensitivity_bytes(workload), _answering_bytes(workload))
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


def _sensitivity_bytes(workload: Workload) -> int:
    """The hidden states before and after every block, which the backward pass reads."""
    if not workload.job.mixed_precision:
        return 0
    tokens_per_rank = min(workload.local_tokens, SENSITIVITY_TOKENS + SENSITIVITY_SEQ_LEN)
    num_tables = len(workload.blocks) + 1
    return tokens_per_rank * workload.ranks.world_size * workload.hidden_size * num_tables * FLOAT32_BYTES


def _answering_bytes(workload: Workload) -> int:
    """For greedy answers, the engine maps floats from the checkpoint, and packed weights from a scratch file."""
    if not workload.checks_answers:
        return 0
    lm_head = workload.vocab_size * workload.embedding_size  # it is rounded to 8 bits
    packed_source = workload.source.checkpoint.nbytes if workload.source.is_quantized else 0
    return max(workload.output_bytes, packed_source) + lm_head
