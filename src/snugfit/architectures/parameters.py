"""The parameters that a model of a given shape has, for when its weights are not at hand."""

from collections.abc import Iterator

from snugfit.architectures.spec import Shape, Tower

Parameter = tuple[str, tuple[int, ...], int]  # name, shape and count


def block_parameters(shape: Shape, routes: bool) -> Iterator[Parameter]:
    hidden, is_gemma = shape.hidden, shape.model_type.startswith("gemma")
    yield "norm.weight", (hidden,), 4 if is_gemma else 2
    if shape.model_type in ("qwen3", "qwen3_moe", "gemma3_text"):
        yield "self_attn.norm.weight", (shape.head_dim,), 2
    yield from _linears(shape, "self_attn", _attention(shape))
    if latent := shape.latent:
        yield "self_attn.norm.weight", (latent.rank + latent.query_rank,), 1
    if not routes:
        yield from _linears(shape, "mlp", _mlp(shape, shape.inner))
        return
    yield "mlp.gate.weight", (shape.experts, hidden), 1
    for layer, size in _mlp(shape, shape.expert_inner).items():
        yield f"mlp.experts.{layer}.weight", size, shape.experts
    if shape.shared_inner:
        yield from _linears(shape, "mlp.shared_experts", _mlp(shape, shape.shared_inner))


def tower_parameters(tower: Tower, hidden: int) -> Iterator[Parameter]:
    """CLIP with LLaVA's projector, or SigLIP with Idefics's connector."""
    width, layers = tower.hidden, tower.layers
    yield "attention_proj.weight", (width, width), 4 * layers
    yield "fc1.weight", (tower.inner, width), layers
    yield "fc2.weight", (width, tower.inner), layers
    yield "biases_and_norms", (9 * width + tower.inner,), layers
    yield "embeddings", ((3 * tower.patch**2 + tower.patches + (3 if tower.pooling else 6)) * width,), 1
    yield "linear_1.weight", (hidden, width * (tower.pooling or 1)), 1
    if not tower.pooling:
        yield "linear_2.weight", (hidden, hidden), 1
        yield "projector_biases", (hidden,), 2 + (tower.tiles > 1)


def _attention(shape: Shape) -> dict[str, tuple[int, int]]:
    hidden, queries, keys = shape.hidden, shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
    if latent := shape.latent:
        rank, values = latent.query_rank, shape.heads * latent.value_dim
        return (
            {"q_a_proj": (rank, hidden), "q_b_proj": (queries, rank)} if rank else {"q_proj": (queries, hidden)}
        ) | {
            "kv_a_proj_with_mqa": (latent.rank + latent.rope_dim, hidden),
            "kv_b_proj": (queries - shape.heads * latent.rope_dim + values, latent.rank),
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


def _mlp(shape: Shape, inner: int) -> dict[str, tuple[int, int]]:
    readers = {"gate_up_proj": 2 * inner} if shape.model_type == "phi3" else {"gate_proj": inner, "up_proj": inner}
    return {name: (rows, shape.hidden) for name, rows in readers.items()} | {"down_proj": (shape.hidden, inner)}


def _linears(shape: Shape, owner: str, layers: dict[str, tuple[int, int]]) -> Iterator[Parameter]:
    for layer, size in layers.items():
        yield f"{owner}.{layer}.weight", size, 1
        if layer in shape.biased:
            yield f"{owner}.{layer}.bias", size[:1], 1
