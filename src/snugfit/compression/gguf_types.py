"""The GGUF type of each layer, in a named mix."""

import logging
from collections import defaultdict
from collections.abc import Collection

from snugfit.compression.mixed_precision import size_in_bits
from snugfit.config.gguf_mixes import FALLBACKS, MIXES, TensorRole, type_in_mix
from snugfit.config.gguf_types import GGUF_SCHEMES, GgufScheme
from snugfit.conversion.gguf.language_model import LanguageModel
from snugfit.conversion.gguf.tensors import stays_packed
from snugfit.formats.codecs.gguf_blocks import BLOCK_TYPES

log = logging.getLogger(__name__)

FLOAT_BITS = 16
_KINDS = {
    "token_embd": "embedding",
    "per_layer_token_embd": "embedding",
    "output": "output",
    "attn_k": "attn_k",
    "attn_v": "attn_v",
    "attn_qkv": "attn_v",
    "attn_output": "attn_output",
    **dict.fromkeys(("ffn_down", "ffn_down_exps", "ffn_down_shexp"), "ffn_down"),
}


class LayerTypes:
    """Layers are named as modules."""

    def __init__(self, model: LanguageModel) -> None:
        self.model = model
        self.kinds: dict[str, str] = {}
        self.blocks: dict[str, int] = {}
        blocks_by_kind = defaultdict(set)
        experts = set()
        for parameter, placement in model.placements.items():
            if parameter.endswith(".weight"):
                layer = parameter.removesuffix(".weight")
                *prefix, name, _ = placement.pieces[0].name.split(".")
                self.kinds[layer] = _KINDS.get(name, "other")
                self.blocks[layer] = int(prefix[1]) if prefix else 0
                blocks_by_kind[self.kinds[layer]].add(self.blocks[layer])
                experts.add(placement.pieces[0].expert)
        if model.is_tied:
            self.kinds[model.source.embedding_name] = "output"
            blocks_by_kind["output"].add(0)
        self.blocks_by_kind = {kind: sorted(blocks) for kind, blocks in blocks_by_kind.items()}
        self.num_experts = len(experts - {None})

    @property
    def vocabulary_layers(self) -> list[str]:
        return [layer for layer, kind in self.kinds.items() if kind in ("embedding", "output")]

    def in_mix(self, mix: str, layers: Collection[str], coarse_ends: bool) -> dict[str, GgufScheme]:
        """With `coarse_ends`, the output layer has the main type too. It warns of layers that cannot have theirs."""
        schemes = {}
        replaced: dict[tuple[str, str], list[str]] = defaultdict(list)
        for layer in layers:
            is_coarse = coarse_ends and self.kinds[layer] == "output"
            type_name = MIXES[mix] if is_coarse else type_in_mix(mix, self._role(layer))
            scheme = self.nearest(layer, type_name)
            if scheme:
                schemes[layer] = scheme
            if str(scheme) != type_name:
                replaced[type_name, str(scheme or "float")].append(layer)
        for (type_name, replacement), names in replaced.items():
            cause = self._why_not(names[0], type_name)
            log.warning("%d layers fall back from %s to %s: %s.", len(names), type_name, replacement, cause)
        return schemes

    def bits_in_llama_cpp(self, mix: str, layer: str) -> int:
        """Its quantizer rounds a weight after rearranging it, so only the rows' length limits the type."""
        rows, columns = self.model.source.entries[f"{layer}.weight"].shape
        wanted = type_in_mix(mix, self._role(layer))
        for type_name in (wanted, FALLBACKS.get(wanted, wanted)):
            if columns % BLOCK_TYPES[type_name].size == 0:
                return size_in_bits((rows, columns), GGUF_SCHEMES[type_name])
        return rows * columns * FLOAT_BITS

    def nearest(self, layer: str, type_name: str) -> GgufScheme | None:
        """The type if the layer can have it, and otherwise the one that llama.cpp falls back to, if that will do."""
        placement = self.model.placements[f"{layer}.weight"]
        for name in (type_name, FALLBACKS.get(type_name, type_name)):
            if all(stays_packed(placement, piece, self._columns(layer), name) for piece in placement.pieces):
                return GGUF_SCHEMES[name]
        return None

    def tensor_of(self, layer: str) -> str:
        """The layers of one tensor, which are a block's experts, must share a type."""
        return self.model.placements[f"{layer}.weight"].pieces[0].name

    def _why_not(self, layer: str, type_name: str) -> str:
        columns = self._columns(layer)
        block_size = BLOCK_TYPES[type_name].size
        if columns % block_size:
            return f"{layer} has rows of {columns}, which are no multiple of {block_size}"
        return f"llama.cpp stores {layer} in another order, which would cut through the blocks"

    def _columns(self, layer: str) -> int:
        return self.model.source.entries[f"{layer}.weight"].shape[1]

    def _role(self, layer: str) -> TensorRole:
        config = self.model.config
        kind = self.kinds[layer]
        blocks = self.blocks_by_kind[kind]
        num_heads = config["num_attention_heads"]
        return TensorRole(
            kind,
            position=blocks.index(self.blocks[layer]),
            count=len(blocks),
            queries_per_key=num_heads // (config.get("num_key_value_heads") or num_heads),
            num_experts=self.num_experts,
        )
