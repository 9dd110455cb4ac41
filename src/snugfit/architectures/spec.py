"""What a dry pass found out about a model, as plain data. The planner and the loader both go by it."""

from dataclasses import dataclass

from snugfit.architectures.plain_spec import PlainBlockSpec
from snugfit.config.constants import MAX_CROSS_ATTENTION_IMAGES, MAX_JOINT_IMAGES

# The styles of transformers' tp_plan. A colwise layer is sharded by its outputs, and a rowwise one by its inputs.
COLWISE = "colwise"
ROWWISE = "rowwise"
COLWISE_GATHER_OUTPUT = "colwise_gather_output"
ROWWISE_SPLIT_INPUT = "rowwise_split_input"
TP_STYLES = (COLWISE, ROWWISE, COLWISE_GATHER_OUTPUT, ROWWISE_SPLIT_INPUT)


@dataclass(frozen=True)
class MLASpec:
    """Multi-head latent attention, whose KV cache holds one compressed vector for each token."""

    kv_lora_rank: int
    qk_rope_head_dim: int


@dataclass(frozen=True)
class AttentionSpec:
    """An attention module that the kernels can compute on a paged KV cache."""

    name: str  # relative to its block, as are all names in a block's spec
    num_heads: int
    num_kv_heads: int
    head_dim: int  # of queries and keys
    value_dim: int
    scale: float
    window: int | None = None
    chunk: int | None = None
    softcap: float | None = None
    has_sinks: bool = False
    mla: MLASpec | None = None
    kv_source: int | None = None  # with shared KV, the block whose keys and values it reads

    @property
    def reach(self) -> int | None:
        """The most keys that a query sees, or None if it sees all before it."""
        return self.window or self.chunk

    def is_kv_projection(self, rows: int) -> bool:
        """Whether a layer of it with this many outputs has them for each KV head, and not for each query head."""
        return self.num_kv_heads < self.num_heads and rows in (
            self.num_kv_heads * self.head_dim,
            self.num_kv_heads * self.value_dim,
        )


@dataclass(frozen=True)
class MixerSpec:
    """A module that keeps state in transformers' cache, and so without kernels takes one sequence at a time."""

    name: str
    cache_argument: int | str  # the position or the keyword at which it takes the cache
    has_state: bool  # if not, it only reads the sequence's length
    has_kernels: bool = False  # whether the kernels' convolution and recurrence do all that keeps state


@dataclass(frozen=True)
class CacheSpec:
    """What transformers' cache holds for one sequence in one block. Pages are not counted here."""

    state_bytes: int = 0  # whatever the length, in float32: convolution and recurrent state
    elements_per_token: int = 0  # that are kept for every token
    window_elements_per_token: int = 0  # that are kept for the last `window` tokens
    window: int = 0


@dataclass(frozen=True)
class MoESpec:
    name: str  # of the module that holds the routed experts
    num_experts: int
    top_k: int
    is_plain: bool  # whether each is a SiLU-gated MLP that takes the router's top k, as the fused kernels do


@dataclass(frozen=True)
class BlockSpec:
    runs_on_text: bool = True  # a block of cross-attention runs only with images
    attentions: tuple[AttentionSpec, ...] = ()  # none on the general path
    mixers: tuple[MixerSpec, ...] = ()  # none on the general path
    cache: CacheSpec = CacheSpec()
    moe: MoESpec | None = None
    plain: PlainBlockSpec | None = None
    output_length: int | None = None  # of the tuple that it returns; None for a tensor
    tp_styles: tuple[tuple[str, str], ...] = ()  # each layer that tensor parallelism shards, with its style


@dataclass(frozen=True)
class ActivationPeak:
    """The bytes that are alive at the peak of one module. Only on the general path do they grow with the keys."""

    per_token: float
    per_key: float = 0
    per_score: float = 0  # for each pair of a token and a key


@dataclass(frozen=True)
class ActivationSpec:
    """What one pass needs besides weights and caches, on a rank that has every layer whole."""

    peaks: frozenset[ActivationPeak] = frozenset()
    handed_on: int = 0  # the bytes for each token that blocks pass on besides their hidden states

    def peak(self, num_tokens: int, num_keys: int) -> int:
        sizes = [
            peak.per_token * num_tokens + peak.per_key * num_keys + peak.per_score * num_tokens * num_keys
            for peak in self.peaks
        ]
        return int(max(sizes, default=0))


@dataclass(frozen=True)
class VisionSpec:
    """The sizes for the largest image, and how the language model attends to images."""

    max_tokens: int  # that it becomes in the prompt, or somewhat more
    pixel_elements: int  # that the image processor makes of it
    encoder_elements: int  # the peak of the vision encoder's activations
    feature_elements: int  # that are kept for each of its tokens until prefill has passed it
    is_two_way: bool = False  # whether an image's tokens see each other
    is_prefix_lm: bool = False  # whether tokens see later ones beyond their image, so that a prompt is one step
    has_cross_attention: bool = False  # whether images act on all later tokens, and take no places of their own
    keys_per_image: int = 0  # of cross-attention
    elements_per_key: int = 0  # that each block of cross-attention caches, the value included
    encodes_apart: bool = False  # whether the encoder is known to take a prompt's images one at a time

    @property
    def max_joint_images(self) -> int:
        """The most images in a prompt that is encoded as a whole."""
        return MAX_CROSS_ATTENTION_IMAGES if self.has_cross_attention else MAX_JOINT_IMAGES

    @property
    def max_cross_keys(self) -> int:
        return self.max_joint_images * self.keys_per_image


@dataclass(frozen=True)
class ModelSpec:
    blocks: tuple[BlockSpec, ...]
    hidden_size: int  # the elements that pass between blocks for each token
    vocab_size: int  # of the logits
    max_model_len: int
    num_heads: int  # of the widest attention, or 0 if there is none
    num_kv_heads: int
    sliding_window: int  # the longest reach of a paged attention that has one, or 0
    long_rope_threshold: int | None  # the length at which long RoPE changes its frequencies
    refusal: str | None  # why the engine cannot run it
    general_reason: str | None  # why the whole model takes the general path
    takes_chunks: bool  # whether it takes several tokens at once after its cache has begun
    needs_position_ids: bool  # whether it does not count positions from its cache
    pipeline_obstacle: str | None  # why its blocks cannot be split between ranks
    steps: tuple[int, ...]  # the block that each step through the depth runs. A looped model runs some again.
    read_later: frozenset[int]  # the steps whose output more than the next one gets, as with attention residuals
    is_chained: bool  # whether each block takes the last one's output, and otherwise only what the positions decide
    hands_on: bool  # whether blocks pass on more than their hidden states, such as shared keys and values
    vision_modules: tuple[str, ...]  # those that text alone does not reach: encoders and projectors
    audio_modules: tuple[str, ...]  # those of them that are for audio, and so are never loaded
    vision: VisionSpec | None

    @property
    def num_layers(self) -> int:
        return len(self.blocks)

    @property
    def is_sequential(self) -> bool:
        return self.steps == tuple(range(self.num_layers))

    @property
    def image_tokens(self) -> int:
        return self.vision.max_tokens if self.vision else 0

    def cross_attention_elements(self, block: BlockSpec) -> int:
        """The keys and values that a block caches for the images of one sequence."""
        if self.vision is None or block.runs_on_text:
            return 0
        return self.vision.max_cross_keys * self.vision.elements_per_key

    @property
    def has_state(self) -> bool:
        """Whether a sequence keeps anything outside pages. That cannot be shared."""
        return bool(self.general_reason) or any(mixer.has_state for block in self.blocks for mixer in block.mixers)

    @property
    def can_rewind(self) -> bool:
        """Whether rejected draft tokens can be taken back, provided that the mixers run on their kernels."""
        mixers = [mixer for block in self.blocks for mixer in block.mixers if mixer.has_state]
        return not self.general_reason and all(mixer.has_kernels for mixer in mixers)

    @property
    def packs_windows(self) -> bool:
        """Whether a pass with no cache can take several sequences in one row."""
        return not self.general_reason and not any(block.mixers for block in self.blocks)

    def is_audio(self, name: str) -> bool:
        return any(name == module or name.startswith(f"{module}.") for module in self.audio_modules)

    def is_vision(self, name: str) -> bool:
        return any(name == module or name.startswith(f"{module}.") for module in self.vision_modules)
