"""How the supported architectures differ, as data."""

from dataclasses import dataclass

from snugfit.checkpoint.reader import CONFIG, Checkpoint
from snugfit.errors import InputError


@dataclass(frozen=True)
class Family:
    """Linear layers are named from their block."""

    attention_inputs: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    attention_output: str = "self_attn.o_proj"
    mlp_inputs: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    mlp_output: str = "mlp.down_proj"
    # Attention and MLP each read through one RMS norm and add straight to the residual stream.
    plain_block: bool = True
    vision_parts: tuple[str, ...] = ()

    @property
    def stages(self) -> tuple[tuple[str, ...], ...]:
        """In order of use. The layers of a stage read the same input."""
        return self.attention_inputs, (self.attention_output,), self.mlp_inputs, (self.mlp_output,)


FAMILIES = {
    "llama": Family(),
    "mistral": Family(),
    "qwen2": Family(),
    "qwen3": Family(),
    "phi3": Family(attention_inputs=("self_attn.qkv_proj",), mlp_inputs=("mlp.gate_up_proj",)),
    "gemma2": Family(plain_block=False),
    "gemma3_text": Family(plain_block=False),
    "gemma3": Family(plain_block=False, vision_parts=("vision_tower", "multi_modal_projector")),
}


def family_of(checkpoint: Checkpoint) -> Family:
    model_type = checkpoint.config.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise InputError(
            f"{checkpoint.folder / CONFIG}: the architecture {model_type!r} is not supported. "
            f"These are: {', '.join(FAMILIES)}."
        )
    return FAMILIES[model_type]
