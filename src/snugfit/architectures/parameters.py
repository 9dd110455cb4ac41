"""The parameters that a model of a given shape has, for when its weights are not at hand."""

from collections.abc import Iterator

from snugfit.architectures.spec import ModelSpec, VisionSpec

Parameter = tuple[str, tuple[int, ...], int]  # name, shape and count


def block_parameters(shape: ModelSpec, routes: bool) -> Iterator[Parameter]:
    hidden, is_gemma = shape.hidden_size, shape.model_type.startswith("gemma")
    yield "norm.weight", (hidden,), 4 if is_gemma else 2
    if shape.model_type in ("qwen3", "qwen3_moe", "gemma3_text"):
        yield "self_attn.norm.weight", (shape.head_dim,), 2
    yield from _linears(shape, "self_attn", _attention(shape))
    if latent := shape.mla:
        yield "self_attn.norm.weight", (latent.kv_lora_rank + latent.q_lora_rank,), 1
    if not routes:
        yield from _linears(shape, "mlp", _mlp(shape, shape.intermediate_size))
        return
    yield "mlp.gate.weight", (shape.num_experts, hidden), 1
    for layer, size in _mlp(shape, shape.moe_intermediate_size).items():
        yield f"mlp.experts.{layer}.weight", size, shape.num_experts
    if shape.shared_intermediate_size:
        yield from _linears(shape, "mlp.shared_experts", _mlp(shape, shape.shared_intermediate_size))


def vision_encoder_parameters(vision_encoder: VisionSpec, hidden: int) -> Iterator[Parameter]:
    """CLIP with LLaVA's projector, or SigLIP with Idefics's connector."""
    width, layers = vision_encoder.hidden_size, vision_encoder.num_layers
    yield "attention_proj.weight", (width, width), 4 * layers
    yield "fc1.weight", (vision_encoder.intermediate_size, width), layers
    yield "fc2.weight", (width, vision_encoder.intermediate_size), layers
    yield "biases_and_norms", (9 * width + vision_encoder.intermediate_size,), layers
    yield (
        "embeddings",
        ((3 * vision_encoder.patch_size**2 + vision_encoder.patches + (3 if vision_encoder.pooling else 6)) * width,),
        1,
    )
    yield "linear_1.weight", (hidden, width * (vision_encoder.pooling or 1)), 1
    if not vision_encoder.pooling:
        yield "linear_2.weight", (hidden, hidden), 1
        yield "projector_biases", (hidden,), 2 + (vision_encoder.max_tiles > 1)


def _attention(shape: ModelSpec) -> dict[str, tuple[int, int]]:
    hidden, queries, keys = shape.hidden_size, shape.num_heads * shape.head_dim, shape.num_kv_heads * shape.head_dim
    if latent := shape.mla:
        rank, values = latent.q_lora_rank, shape.num_heads * latent.v_head_dim
        return (
            {"q_a_proj": (rank, hidden), "q_b_proj": (queries, rank)} if rank else {"q_proj": (queries, hidden)}
        ) | {
            "kv_a_proj_with_mqa": (latent.kv_lora_rank + latent.qk_rope_head_dim, hidden),
            "kv_b_proj": (queries - shape.num_heads * latent.qk_rope_head_dim + values, latent.kv_lora_rank),
            "o_proj": (hidden, values),
        }
    if shape.model_type == "phi3":
        return {"qkv_proj": (queries + 2 * keys, hidden), "o_proj": (hidden, queries)}
    return {
        "q_proj": (queries, hidden),
        "k_proj": (keys, hidden),
        "v_proj": (keys, hidden),
        "o_proj": (hidden, queries),
    }


def _mlp(shape: ModelSpec, inner: int) -> dict[str, tuple[int, int]]:
    readers = {"gate_up_proj": 2 * inner} if shape.model_type == "phi3" else {"gate_proj": inner, "up_proj": inner}
    return {name: (rows, shape.hidden_size) for name, rows in readers.items()} | {
        "down_proj": (shape.hidden_size, inner)
    }


def _linears(shape: ModelSpec, owner: str, layers: dict[str, tuple[int, int]]) -> Iterator[Parameter]:
    for layer, size in layers.items():
        yield f"{owner}.{layer}.weight", size, 1
        if layer in shape.biased:
            yield f"{owner}.{layer}.bias", size[:1], 1
