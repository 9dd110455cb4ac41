"""Scratch memory, in bytes: the activations of a step, logits, and images on their way into the prompt."""

from functools import lru_cache

from snugfit.architectures.spec import COLWISE_GATHER_OUTPUT, AttentionSpec, BlockSpec
from snugfit.config.constants import (
    FLOAT32_BYTES,
    GENERAL_SCORES,
    MAX_IMAGE_SIDE,
    MIB,
    PAGE_SIZE,
    captured_sizes,
    chunk_elements,
    general_chunk_size,
    logits_chunk_size,
    sampler_chunk_size,
)
from snugfit.planner.costs import Costs, PartName
from snugfit.planner.inventory import HEAD, VISION_ENCODER, Part
from snugfit.planner.sizes import part_size
from snugfit.utils.units import ceil_div

_PER_DECODED_PIXEL = 8  # bytes: a decoded image, and one copy
_PER_KEPT_PIXEL = 4  # bytes: a shrunk image that waits for the others of its prompt
_PER_RESIZED_PIXEL = 16  # bytes, while the image processor splits it into tiles
_KERNEL_TEMPORARIES = 1.05  # the meta device does not show what torch's kernels allocate for themselves
_HEAP_GAPS = 0.4  # of the activations, which glibc's heap holds besides them
_MAX_HEAP_GAPS = 32 * MIB  # large tensors are not on the heap
_LOGITS_COPIES = 3  # a step's logits, and one copy each for penalties and masks
_PER_SORTED_LOGIT = 48  # bytes, while the sampler works on a chunk of rows
_PER_TOKEN_COUNT = 4  # bytes, in the table that penalties are computed from


def step_scratch(costs: Costs, on_gpu: bool) -> int:
    """The peak of the activations in a block, for a step of as many tokens as the scheduler allows."""
    return _activations_of_step(costs, on_gpu) + _rewinding(costs, on_gpu)


def _activations_of_step(costs: Costs, on_gpu: bool) -> int:
    num_tokens = _step_tokens(costs)
    if costs.is_all_fused(on_gpu) and not costs.inventory.spec.has_state:  # a mixer's own code may have to run
        return _fused_step(costs, num_tokens)
    unfused = _unfused_step(costs, num_tokens, on_gpu)
    if any(costs.is_fused(block, on_gpu) for block in costs.distinct_blocks):  # native buffers are never freed
        return unfused + _fused_step(costs, num_tokens)
    return unfused


def _rewinding(costs: Costs, on_gpu: bool) -> int:
    """What draft tokens need in mixers: every block's inputs of the last step, and copies of one block's state."""
    scheduler = costs.config.scheduler
    may_draft = scheduler.num_draft_tokens or (scheduler.auto_draft_tokens and costs.mode(on_gpu).is_native)
    if not (may_draft and costs.inventory.spec.can_rewind):
        return 0
    blocks = costs.inventory.blocks[costs.blocks.start : costs.blocks.stop]
    inputs = 2 * FLOAT32_BYTES * sum(map(_mixer_size, blocks))  # of the convolution, and of the recurrence
    state = max(block.cache.state_bytes for block in costs.inventory.spec.blocks)
    return scheduler.max_logit_rows * inputs + scheduler.max_logit_rows // 2 * state


@lru_cache(maxsize=1024)
def _mixer_size(part: Part) -> int:
    """The outputs of all the layers in a block's mixers with state."""
    prefixes = tuple(f"{mixer.name}." for mixer in part.block.mixers if mixer.has_state) if part.block else ()
    return sum(layer.shape[0] for layer in part.items if layer.is_linear and layer.name.startswith(prefixes))


def host_experts_scratch(costs: Costs) -> int:
    """The activations of a step in the experts that the CPU computes for a GPU."""
    return _step_tokens(costs) * _plain_activations(costs, costs.mode(on_gpu=False).itemsize)


def host_lookup_scratch(costs: Costs) -> int:
    """The rows that a step takes from the embeddings, with the copies that dequantizing them makes."""
    tables = (costs.inventory.embedding, *costs.inventory.other_tables)
    return 3 * FLOAT32_BYTES * _step_tokens(costs) * sum(table.shape[1] for table in tables)


def _step_tokens(costs: Costs) -> int:
    num_tokens = costs.config.scheduler.max_batched_tokens
    vision = costs.inventory.spec.vision
    if vision and vision.is_two_way:  # such an image is never split between passes
        num_tokens = max(num_tokens, vision.max_tokens)
    return min(num_tokens, costs.cache_size.num_pages * PAGE_SIZE)


def extra_scratch(costs: Costs, part: PartName, on_gpu: bool) -> int:
    """What the head or the vision encoder needs on top of `step_scratch`. Other parts need nothing more."""
    kept = 0
    if part == HEAD:
        kept = _kept_with_head(costs, on_gpu)
        needed = _logits(costs, on_gpu)
        if costs.draft:
            needed += step_scratch(costs.draft, on_gpu)
    elif part == VISION_ENCODER:
        needed = _vision_encoder(costs, on_gpu)
    else:
        return 0
    needed += costs.size(part, on_gpu).dequantizing
    if costs.is_all_fused(on_gpu):  # native buffers are never freed, so their memory cannot be reused
        return kept + needed
    return kept + max(0, needed - step_scratch(costs, on_gpu))


def image_features(costs: Costs, on_gpu: bool) -> int:
    """The vision encoder's output for all the images that one step reaches."""
    spec = costs.inventory.spec
    vision = spec.vision
    if vision is None:
        return 0
    cache_tokens = costs.cache_size.num_pages * PAGE_SIZE
    image_tokens = _images_at_once(costs) * vision.max_tokens
    num_tokens = min(cache_tokens, 2 * (image_tokens + costs.config.scheduler.max_batched_tokens))
    # With cross-attention, a sequence keeps its images' states, and each token of its prompt a row of their mask.
    cross_attention = vision.max_cross_keys * (costs.max_num_seqs * spec.hidden_size + cache_tokens)
    return (num_tokens * vision.feature_elements + cross_attention) * costs.mode(on_gpu).itemsize


def _images_at_once(costs: Costs) -> int:
    """How many of the largest images are encoded together. Only the processor could tell of other such models."""
    vision = costs.inventory.spec.vision
    if not vision or not (vision.is_prefix_lm or vision.has_cross_attention):
        return 1
    return min(vision.max_joint_images, ceil_div(costs.cache_size.max_model_len, vision.max_tokens))


def image_preprocessing(costs: Costs) -> int:
    """The host memory for decoding the largest image or for splitting it into tiles, whichever is more."""
    vision = costs.inventory.spec.vision
    if not costs.is_driver or vision is None:
        return 0
    max_pixels = costs.config.model.max_image_pixels
    decoding = _PER_DECODED_PIXEL * max_pixels
    num_images = _images_at_once(costs)
    resized_pixels = min(max_pixels, MAX_IMAGE_SIDE**2)
    pixel_values = num_images * vision.pixel_elements * FLOAT32_BYTES
    tiling = 3 * pixel_values + _PER_RESIZED_PIXEL * resized_pixels
    return max(decoding, tiling) + (num_images - 1) * _PER_KEPT_PIXEL * resized_pixels


def _fused_step(costs: Costs, num_tokens: int) -> int:
    """The buffers of the native block. Each term counts float32 numbers for one token."""
    spec = costs.inventory.spec
    qkv_size = _qkv_size(costs)
    intermediate_size = _intermediate_size(costs)
    mixer_size = max(map(_mixer_size, costs.distinct_blocks))
    projections = max(2 * intermediate_size, qkv_size, mixer_size)  # one buffer takes q, k and v, and later gate and up
    quantized_inputs = 0.44 * intermediate_size  # int8, with their scales and sums
    has_more_stages = any(block.plain and not block.plain.has_simple_attention for block in spec.blocks)
    attention = 2 * max(qkv_size, mixer_size) if has_more_stages else qkv_size
    hidden_states = 4 * spec.hidden_size
    experts = 2 * intermediate_size + 2 * spec.hidden_size if any(block.moe for block in spec.blocks) else 0
    per_token = projections + quantized_inputs + attention + hidden_states + experts
    return int(num_tokens * FLOAT32_BYTES * per_token)


def _unfused_step(costs: Costs, num_tokens: int, on_gpu: bool) -> int:
    mode = costs.mode(on_gpu)
    activations = _activations(costs, num_tokens, on_gpu)
    dequantizing = max(part_size(block, costs.shard_plan, mode).dequantizing for block in costs.distinct_blocks)
    gathering = num_tokens * _gathered_size(costs) * mode.itemsize
    return activations + max(
        dequantizing, gathering, _reference_attention(costs, on_gpu), _cross_attention(costs, on_gpu)
    )


def _activations(costs: Costs, num_tokens: int, on_gpu: bool) -> int:
    measured = int(_KERNEL_TEMPORARIES * _measured(costs, num_tokens, on_gpu))
    if not on_gpu:
        measured += min(int(_HEAP_GAPS * measured), _MAX_HEAP_GAPS)
    return max(num_tokens * _plain_activations(costs, costs.mode(on_gpu).itemsize), measured)


def _cross_attention(costs: Costs, on_gpu: bool) -> int:
    """Eager attention repeats the images' keys and values for each query head, and makes a pass's scores at once."""
    spec = costs.inventory.spec
    num_keys = spec.vision.max_cross_keys if spec.vision else 0
    num_scores = min(GENERAL_SCORES, spec.num_heads * num_keys * costs.config.scheduler.max_batched_tokens)
    return 2 * num_keys * spec.hidden_size * costs.mode(on_gpu).itemsize + 3 * FLOAT32_BYTES * num_scores


def _plain_activations(costs: Costs, itemsize: int) -> int:
    """The bytes for one token. Attention, the MLP and the norms run in turn, so only the largest of them counts."""
    hidden_size = costs.inventory.spec.hidden_size
    attention = 4 * _qkv_size(costs) * itemsize
    mlp = 4 * _intermediate_size(costs) * itemsize
    norm = 4 * hidden_size * FLOAT32_BYTES
    hidden_states = 5 * hidden_size * itemsize
    return max(attention, mlp, norm) + hidden_states


def _measured(costs: Costs, num_tokens: int, on_gpu: bool) -> int:
    """The peak of the model's own code, as the meta device showed it."""
    spec = costs.inventory.spec
    activations = costs.inventory.activations.get(costs.mode(on_gpu).itemsize)
    if activations is None:
        return 3 * FLOAT32_BYTES * GENERAL_SCORES if spec.general_reason else 0
    if not spec.general_reason:
        return activations.peak(num_tokens, num_keys=0)

    # A pass takes fewer tokens as its keys grow. The peak is at the last pass of a full step, or at the very last.
    max_len = costs.cache_size.max_model_len
    last_full_step = min(max_len, general_chunk_size(spec.num_heads, num_tokens))
    peaks = []
    for num_keys in (last_full_step, max_len):
        pass_tokens = min(num_tokens, num_keys, general_chunk_size(spec.num_heads, num_keys))
        peaks.append(activations.peak(pass_tokens, num_keys))
    return max(peaks)


def _gathered_size(costs: Costs) -> int:
    """The numbers for one token that gathering a layer's outputs from all ranks holds besides the result."""
    sizes = []
    for part in costs.distinct_blocks:
        for parameter in part.items:
            if parameter.is_linear and part.block:
                style = costs.shard_plan.style(part.block, parameter.name.removesuffix(".weight"), *parameter.shape)
                if style == COLWISE_GATHER_OUTPUT:
                    sizes.append(2 * parameter.shape[0])
    return max(sizes, default=0)


def _attentions(costs: Costs) -> set[tuple[BlockSpec, AttentionSpec]]:
    blocks = [part.block for part in costs.distinct_blocks if part.block]
    return {(block, attention) for block in blocks for attention in block.attentions}


def _qkv_size(costs: Costs) -> int:
    """The numbers in one token's queries, keys and values on this rank."""
    sizes = []
    for block, attention in _attentions(costs):
        num_heads = len(costs.shard_plan.heads(block, attention))
        if attention.mla:
            sizes.append(num_heads * (costs.kv_elements_per_token(block, attention) + attention.head_dim))
        else:
            sizes.append((num_heads + 2 * len(costs.shard_plan.kv_heads(block, attention))) * attention.head_dim)
    return max(sizes, default=0)


def _intermediate_size(costs: Costs) -> int:
    """The widest input of a linear layer on this rank."""
    sizes = []
    for part in costs.distinct_blocks:
        for parameter in part.items:
            if parameter.is_linear and part.block:
                layer = parameter.name.removesuffix(".weight")
                sizes.append(costs.shard_plan.shard(part.block, layer, *parameter.shape).shape[1])
    return max(sizes, default=0)


def _reference_attention(costs: Costs, on_gpu: bool) -> int:
    return max((_gathered_attention(costs, *found, on_gpu) for found in _attentions(costs)), default=0)


def _gathered_attention(costs: Costs, block: BlockSpec, attention: AttentionSpec, on_gpu: bool) -> int:
    """The reference path gathers a sequence's keys and values, and makes its scores a chunk at a time."""
    if costs.mode(on_gpu).is_native:
        return 0
    kv_len = costs.sliding_pages * PAGE_SIZE if costs.is_sliding(attention) else costs.cache_size.max_model_len

    scores_per_query = len(costs.shard_plan.heads(block, attention)) * kv_len
    scores_per_step = scores_per_query * costs.config.scheduler.max_batched_tokens
    num_scores = max(scores_per_query, min(chunk_elements(on_gpu), scores_per_step))
    scores = 3 * FLOAT32_BYTES * num_scores

    num_gathered = kv_len * costs.kv_elements_per_token(block, attention)
    if attention.mla:  # its one vector is gathered as the key and again as the value
        num_gathered *= 2
    gathered = (costs.kv_itemsize(on_gpu) + 2 * FLOAT32_BYTES) * num_gathered
    return scores + gathered


def _logits(costs: Costs, on_gpu: bool) -> int:
    """The peak of scoring a chunk of a prompt, or of sampling."""
    vocab_size = costs.inventory.spec.vocab_size
    prompt_rows = min(logits_chunk_size(vocab_size, on_gpu), costs.cache_size.max_model_len)
    scoring = 2 * FLOAT32_BYTES * vocab_size * prompt_rows
    num_logits = vocab_size * costs.config.scheduler.max_logit_rows
    num_sorted = min(num_logits, vocab_size * sampler_chunk_size(vocab_size, on_gpu))
    sampling = _LOGITS_COPIES * FLOAT32_BYTES * num_logits + _PER_SORTED_LOGIT * num_sorted
    return max(scoring, sampling)


def _kept_with_head(costs: Costs, on_gpu: bool) -> int:
    """What stays allocated from step to step, and so shares no memory with the activations."""
    kept = _PER_TOKEN_COUNT * costs.max_num_seqs * costs.inventory.spec.vocab_size if costs.is_driver else 0
    if on_gpu:
        kept += _cuda_graphs(costs)
    if on_gpu and costs.draft and not costs.draft.inventory.is_mtp:
        kept += _cuda_graphs(costs.draft)
    return kept


def _cuda_graphs(costs: Costs) -> int:
    """The pool that all graphs share, which holds a decode step of the largest, and their buffer of logits."""
    spec = costs.inventory.spec
    if costs.config.model.enforce_eager or spec.general_reason or spec.has_state:
        return 0
    num_rows = max(captured_sizes(costs.config.scheduler.max_logit_rows))
    num_logits = num_rows * spec.vocab_size
    pool = _activations(costs, num_rows, on_gpu=True) + num_logits * costs.mode(on_gpu=True).itemsize
    return pool + FLOAT32_BYTES * num_logits


def _vision_encoder(costs: Costs, on_gpu: bool) -> int:
    """The activations of the largest images as they pass through the vision encoder and the projector."""
    vision = costs.inventory.spec.vision
    if vision is None:
        return 0
    num_images = _images_at_once(costs)
    activations = vision.encoder_elements * (1 if vision.encodes_apart else num_images)
    return costs.mode(on_gpu).itemsize * (activations + num_images * vision.pixel_elements)
