"""A whole model in memory, with its paged cache: tokens in, logits out."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from snugfit.errors import NumericalError
from snugfit.kernels.cpu import CpuKernels
from snugfit.kernels.interface import LayerCache, Span, Step
from snugfit.model.attention import PagedSequences
from snugfit.model.fused import fuse
from snugfit.model.loader import Loader
from snugfit.model.rotary import RotaryBySequence, switch_length
from snugfit.model.vision import IMAGE, image_features
from snugfit.model.watch import FLOAT16_MAX, Peaks


@dataclass(frozen=True)
class Work:
    """One sequence's share of a step."""

    tokens: list[int]  # the whole sequence so far
    span: Span
    images: Tensor | None = None  # a row for each IMAGE in the tokens


class Decoder:
    @torch.inference_mode()
    def __init__(self, loader: Loader) -> None:
        self.loader = loader
        skeleton, kernels = loader.skeleton, loader.kernels
        self.model = loader.shell(vision=skeleton.family.sees_images)
        decoder = self.model.get_decoder()
        self.blocks = nn.ModuleList(loader.block(index) for index in range(len(skeleton.blocks)))
        self.fused_blocks = self.blocks
        if isinstance(kernels, CpuKernels):
            cache = self._layer_cache(1)
            self.fused_blocks = nn.ModuleList(
                fuse(block, index, skeleton, kernels, decoder.rotary_emb, cache)
                for index, block in enumerate(self.blocks)
            )
        decoder.layers = self.fused_blocks
        # A sequence that grows past this length must be computed again from its start.
        self.rope_switch = switch_length(skeleton.config)
        if self.rope_switch:
            self.rotary = decoder.rotary_emb = RotaryBySequence(decoder.rotary_emb)
        self.caches: list[LayerCache] = []

    @property
    def page_bytes(self) -> int:
        cache = self._layer_cache(1)
        return len(self.blocks) * (cache.keys.nbytes + cache.values.nbytes)

    def allocate_cache(self, pages: int) -> None:
        self.caches = [self._layer_cache(pages) for _ in self.blocks]

    @torch.inference_mode()
    def forward(self, work: list[Work], keep: list[int]) -> Tensor:
        """Float32 logits at the places `keep` among the step's tokens. They are finite."""
        # The last token always gets logits, so that an overflow is found in the step that caused it.
        last = sum(item.span.end - item.span.start for item in work) - 1
        places = keep if last in keep[-1:] else [*keep, last]
        logits = self._run(work, places)
        if not logits.sum().isfinite():
            raise NumericalError(self._explain_non_finite(work, places))
        return logits[: len(keep)]

    @torch.inference_mode()
    def see(self, pixel_values: Tensor, image_sizes: Tensor | None) -> list[Tensor]:
        return image_features(self.model, pixel_values.to(self.loader.device, self.loader.dtype), image_sizes)

    def _run(self, work: list[Work], keep: list[int]) -> Tensor:
        device = self.loader.device
        step = Step([item.span for item in work], device)
        if self.rope_switch:
            self.rotary.sequences = [(item.span.end - item.span.start, len(item.tokens)) for item in work]
        ids = [token for item in work for token in item.tokens[item.span.start : item.span.end]]
        output = self.model(
            inputs_embeds=self._embed(torch.tensor([ids], device=device), work),
            position_ids=step.positions[None],
            sequences=PagedSequences(self.loader.kernels, self.caches, step),
            logits_to_keep=torch.tensor(keep, dtype=torch.long, device=device),
            use_cache=False,
        )
        return output.logits[0].float()

    def _embed(self, ids: Tensor, work: list[Work]) -> Tensor:
        embedded = self.model.get_input_embeddings()(ids.clamp(min=0))
        features = [
            item.images[item.tokens[: item.span.start].count(IMAGE) : item.tokens[: item.span.end].count(IMAGE)]
            for item in work
            if item.images is not None
        ]
        if features:
            embedded[ids == IMAGE] = torch.cat(features)
        return embedded

    def _explain_non_finite(self, work: list[Work], keep: list[int]) -> str:
        decoder, peaks = self.model.get_decoder(), Peaks()
        decoder.layers = self.blocks
        try:
            with peaks.watching(self.model):
                self._run(work, keep)
        finally:
            decoder.layers = self.fused_blocks
        layer = peaks.first_non_finite() or "the model"
        if self.loader.dtype == torch.float16:
            return f"{layer} overflows float16, whose largest value is {FLOAT16_MAX:.0f}. Use --dtype bfloat16."
        return f"{layer} gave NaN or infinity. Check the checkpoint with `snugfit verify`."

    def _layer_cache(self, pages: int) -> LayerCache:
        skeleton, loader = self.loader.skeleton, self.loader
        heads, dim = skeleton.config.num_key_value_heads, skeleton.head_dim
        return LayerCache.empty(heads, pages, dim, loader.kernels.cache_dtype, loader.device)
