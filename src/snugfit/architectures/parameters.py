"""Lists a model's parameters from its ModelSpec, for when its weights have not been downloaded."""

from collections.abc import Iterator

from snugfit.architectures.spec import MLASpec, ModelSpec, VisionSpec

Parameter = tuple[str, tuple[int, ...], int]  # name, shape and count
_Shapes = dict[str, tuple[int, int]]  # of linear layers' weights, by layer name


def block_parameters(spec: ModelSpec, is_moe: bool) -> Iterator[Parameter]:
    num_norms = 4 if spec.model_type.startswith("gemma") else 2
    yield "norm.weight", (spec.hidden_size,), num_norms
    if spec.model_type in ("qwen3", "qwen3_moe", "gemma3_text"):
        yield "self_attn.norm.weight", (spec.head_dim,), 2
    yield from _linears(spec, "self_attn", _attention_shapes(spec))
    if spec.mla:
        yield "self_attn.norm.weight", (spec.mla.kv_lora_rank + spec.mla.q_lora_rank,), 1
    if not is_moe:
        yield from _linears(spec, "mlp", _mlp_shapes(spec, spec.intermediate_size))
        return
    yield "mlp.gate.weight", (spec.num_experts, spec.hidden_size), 1
    for layer, shape in _mlp_shapes(spec, spec.moe_intermediate_size).items():
        yield f"mlp.experts.{layer}.weight", shape, spec.num_experts
    if spec.shared_intermediate_size:
        yield from _linears(spec, "mlp.shared_experts", _mlp_shapes(spec, spec.shared_intermediate_size))


def vision_encoder_parameters(vision: VisionSpec, text_hidden_size: int) -> Iterator[Parameter]:
    """The encoder is CLIP with LLaVA's projector, or SigLIP with Idefics's connector."""
    hidden_size = vision.hidden_size
    yield "attention_proj.weight", (hidden_size, hidden_size), 4 * vision.num_layers
    yield "fc1.weight", (vision.intermediate_size, hidden_size), vision.num_layers
    yield "fc2.weight", (hidden_size, vision.intermediate_size), vision.num_layers
    yield "biases_and_norms", (9 * hidden_size + vision.intermediate_size,), vision.num_layers

    other_vectors = 3 if vision.pooling else 6  # biases, norms, and CLIP's class token
    embedding_rows = 3 * vision.patch_size**2 + vision.patches + other_vectors
    yield "embeddings", (embedding_rows * hidden_size,), 1

    yield "linear_1.weight", (text_hidden_size, hidden_size * (vision.pooling or 1)), 1
    if not vision.pooling:
        yield "linear_2.weight", (text_hidden_size, text_hidden_size), 1
        num_vectors = 3 if vision.max_tiles > 1 else 2  # LLaVA-NeXT also has an embedding for the end of a row
        yield "projector_biases", (text_hidden_size,), num_vectors


def _attention_shapes(spec: ModelSpec) -> _Shapes:
    hidden_size = spec.hidden_size
    q_size = spec.num_heads * spec.head_dim
    kv_size = spec.num_kv_heads * spec.head_dim
    if spec.mla:
        return _mla_shapes(spec, spec.mla)
    if spec.model_type == "phi3":
        return {"qkv_proj": (q_size + 2 * kv_size, hidden_size), "o_proj": (hidden_size, q_size)}
    return {
        "q_proj": (q_size, hidden_size),
        "k_proj": (kv_size, hidden_size),
        "v_proj": (kv_size, hidden_size),
        "o_proj": (hidden_size, q_size),
    }


def _mla_shapes(spec: ModelSpec, mla: MLASpec) -> _Shapes:
    q_size = spec.num_heads * spec.head_dim
    k_nope_size = q_size - spec.num_heads * mla.qk_rope_head_dim
    v_size = spec.num_heads * mla.v_head_dim
    shapes = {}
    if mla.q_lora_rank:
        shapes["q_a_proj"] = (mla.q_lora_rank, spec.hidden_size)
        shapes["q_b_proj"] = (q_size, mla.q_lora_rank)
    else:
        shapes["q_proj"] = (q_size, spec.hidden_size)
    shapes["kv_a_proj_with_mqa"] = (mla.kv_lora_rank + mla.qk_rope_head_dim, spec.hidden_size)
    shapes["kv_b_proj"] = (k_nope_size + v_size, mla.kv_lora_rank)
    shapes["o_proj"] = (spec.hidden_size, v_size)
    return shapes


def _mlp_shapes(spec: ModelSpec, intermediate_size: int) -> _Shapes:
    hidden_size = spec.hidden_size
    if spec.model_type == "phi3":
        return {"gate_up_proj": (2 * intermediate_size, hidden_size), "down_proj": (hidden_size, intermediate_size)}
    return {
        "gate_proj": (intermediate_size, hidden_size),
        "up_proj": (intermediate_size, hidden_size),
        "down_proj": (hidden_size, intermediate_size),
    }


def _linears(spec: ModelSpec, module: str, shapes: _Shapes) -> Iterator[Parameter]:
    for layer, shape in shapes.items():
        yield f"{module}.{layer}.weight", shape, 1
        if layer in spec.biased:
            yield f"{module}.{layer}.bias", shape[:1], 1
