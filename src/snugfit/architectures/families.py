"""How the supported architectures differ, as data."""

from dataclasses import dataclass, replace

from snugfit.checkpoint.reader import CONFIG, Checkpoint
from snugfit.utils.errors import InputError

MAX_LAYERS = 4096


@dataclass(frozen=True)
class Sublayer:
    """The linear layers of attention or of the MLP, named relative to the block."""

    readers: tuple[str, ...]  # linear layers that read the residual stream
    writer: str  # the one that gives the module's output


def _sublayer(module: str, readers: list[str], writer: str) -> Sublayer:
    return Sublayer(readers=tuple(f"{module}.{layer}" for layer in readers), writer=f"{module}.{writer}")


_ATTENTION = _sublayer("self_attn", ["q_proj", "k_proj", "v_proj"], "o_proj")
_MLP = _sublayer("mlp", ["gate_proj", "up_proj"], "down_proj")


@dataclass(frozen=True)
class Family:
    attention: Sublayer = _ATTENTION
    mlp: Sublayer = _MLP
    # Attention and MLP each read through one RMS norm and add straight to the residual stream.
    plain_block: bool = True
    has_vision_encoder: bool = False
    takes_images: bool = False
    # Other families run transformers' attention, one sequence at a time. They are compressed and verified, not served.
    is_known: bool = True

    @property
    def stages(self) -> tuple[tuple[str, ...], ...]:
        """The linear layers in order of use. The layers of a stage read the same input."""
        return self.attention.readers, (self.attention.writer,), self.mlp.readers, (self.mlp.writer,)


FAMILIES = {
    "llama": Family(),
    "mistral": Family(),
    "ministral": Family(),
    "qwen2": Family(),
    "qwen3": Family(),
    "phi3": Family(
        attention=_sublayer("self_attn", ["qkv_proj"], "o_proj"),
        mlp=_sublayer("mlp", ["gate_up_proj"], "down_proj"),
    ),
    "gemma2": Family(plain_block=False),
    "gemma3_text": Family(plain_block=False),
    "granite": Family(),
    "granitemoe": Family(),
    "mixtral": Family(),
    "qwen3_moe": Family(),
    "deepseek_v2": Family(plain_block=False),
    "deepseek_v3": Family(plain_block=False),
}
# Models with a vision encoder, and the language model that each has unless its config names another.
WRAPPERS = {"gemma3": "gemma3_text", "llava": "llama", "llava_next": "llama", "idefics3": "llama", "smolvlm": "llama"}


def text_model_type(checkpoint: Checkpoint) -> str:
    model_type = str(checkpoint.config.get("model_type"))
    if model_type not in WRAPPERS:
        return model_type
    text_config = checkpoint.config.get("text_config") or {}
    return str(text_config.get("model_type", WRAPPERS[model_type]))


def family_of(checkpoint: Checkpoint) -> Family:
    model_type = str(checkpoint.config.get("model_type"))
    text_type = text_model_type(checkpoint)
    has_vision_encoder = model_type in WRAPPERS
    if text_type not in FAMILIES:
        return Family(plain_block=False, has_vision_encoder=has_vision_encoder, is_known=False)
    # Gemma 3's image tokens attend in both directions, which the engine does not do.
    takes_images = has_vision_encoder and model_type != "gemma3"
    return replace(FAMILIES[text_type], has_vision_encoder=has_vision_encoder, takes_images=takes_images)


def require_known(checkpoint: Checkpoint) -> None:
    if not family_of(checkpoint).is_known:
        raise InputError(
            f"{checkpoint.folder / CONFIG}: the architecture {checkpoint.config.get('model_type')!r} is not supported "
            f"by snugfit's engine. These are: {', '.join([*FAMILIES, *WRAPPERS])}."
        )
