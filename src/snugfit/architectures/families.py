"""How the supported architectures differ, as data."""

from dataclasses import dataclass, replace

from snugfit.checkpoint.reader import CONFIG, Checkpoint
from snugfit.utils.errors import InputError

MAX_LAYERS = 4096


@dataclass(frozen=True)
class Sublayer:
    """Attention or the MLP. All names are from the block."""

    readers: tuple[str, ...]  # linear layers that read the residual stream
    writer: str  # the one that gives the module's output


def _sublayer(module: str, *layers: str) -> Sublayer:
    *readers, writer = (f"{module}.{layer}" for layer in layers)
    return Sublayer(tuple(readers), writer)


_ATTENTION = _sublayer("self_attn", "q_proj", "k_proj", "v_proj", "o_proj")
_MLP = _sublayer("mlp", "gate_proj", "up_proj", "down_proj")


@dataclass(frozen=True)
class Family:
    attention: Sublayer = _ATTENTION
    mlp: Sublayer = _MLP
    # Attention and MLP each read through one RMS norm and add straight to the residual stream.
    plain_block: bool = True
    has_vision_encoder: bool = False
    takes_images: bool = False
    # Others run their own attention, one sequence at a time. They are compressed and proved, and not served.
    is_known: bool = True

    @property
    def stages(self) -> tuple[tuple[str, ...], ...]:
        """Linear layers in order of use. Those of a stage read the same input."""
        return self.attention.readers, (self.attention.writer,), self.mlp.readers, (self.mlp.writer,)


FAMILIES = {
    "llama": Family(),
    "mistral": Family(),
    "ministral": Family(),
    "qwen2": Family(),
    "qwen3": Family(),
    "phi3": Family(_sublayer("self_attn", "qkv_proj", "o_proj"), _sublayer("mlp", "gate_up_proj", "down_proj")),
    "gemma2": Family(plain_block=False),
    "gemma3_text": Family(plain_block=False),
    **dict.fromkeys(["granite", "granitemoe", "mixtral", "qwen3_moe"], Family()),
    **dict.fromkeys(["deepseek_v2", "deepseek_v3"], Family(plain_block=False)),
}
# Models with a vision tower, and the language model that each has unless its config names another.
WRAPPERS = {"gemma3": "gemma3_text", "llava": "llama", "llava_next": "llama", "idefics3": "llama", "smolvlm": "llama"}


def text_model_type(checkpoint: Checkpoint) -> str:
    if (outer := str(checkpoint.config.get("model_type"))) not in WRAPPERS:
        return outer
    return str((checkpoint.config.get("text_config") or {}).get("model_type", WRAPPERS[outer]))


def family_of(checkpoint: Checkpoint) -> Family:
    outer, model_type = str(checkpoint.config.get("model_type")), text_model_type(checkpoint)
    if model_type not in FAMILIES:
        return Family(plain_block=False, has_vision_encoder=outer in WRAPPERS, is_known=False)
    # Gemma 3's image tokens attend in both directions, which the engine does not do.
    sees_images = outer in WRAPPERS and outer != "gemma3"
    return replace(FAMILIES[model_type], has_vision_encoder=outer in WRAPPERS, takes_images=sees_images)


def require_known(checkpoint: Checkpoint) -> None:
    if not family_of(checkpoint).is_known:
        raise InputError(
            f"{checkpoint.folder / CONFIG}: the architecture {checkpoint.config.get('model_type')!r} is not supported "
            f"by snugfit's engine. These are: {', '.join([*FAMILIES, *WRAPPERS])}."
        )
