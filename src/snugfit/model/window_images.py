"""The images in the windows of a layerwise run. Each window's are encoded once, and kept for every block."""

from typing import Any, Protocol

import torch
from torch import Tensor

from snugfit.architectures.tensors import from_bytes, to_bytes
from snugfit.data.windows import MultimodalWindow, Window
from snugfit.model.devices import to_device
from snugfit.model.encoded_images import EncodedImages
from snugfit.model.image_processor import ImageProcessor
from snugfit.model.images import open_image
from snugfit.model.loader import LazyLoader
from snugfit.model.tokenizer import Tokenizer
from snugfit.model.vision import ImageEncoder


class BytesStore(Protocol):
    """Bytes for each batch, by its first row: a dict, or files on disk."""

    def __getitem__(self, row: int, /) -> bytes: ...
    def __setitem__(self, row: int, data: bytes, /) -> None: ...


class WindowImages:
    """Each method takes a window, which need have no images, and the row of its first token."""

    def __init__(self, loader: LazyLoader, store: BytesStore) -> None:
        self.loader = loader
        self.store = store
        self._encoder: ImageEncoder | None = None
        self._processor: ImageProcessor | None = None
        self._only_embeddings: dict[int, bool] = {}  # for each window in the store

    def arguments(self, window: Window, row: int) -> dict[str, Any]:
        """Those that the language model takes in place of what text alone would give it."""
        if not isinstance(window, MultimodalWindow):
            return {}
        return to_device(self._encoded(window, row).arguments, self.loader.device, self.loader.dtype)

    def two_way_masks(self, window: Window, row: int) -> dict[int, Tensor]:
        if not isinstance(window, MultimodalWindow) or self.are_only_embeddings(window, row):
            return {}
        return to_device(self._encoded(window, row).two_way_masks, self.loader.device, self.loader.dtype)

    def are_only_embeddings(self, window: Window, row: int) -> bool:
        """Whether the blocks get nothing of the images but their hidden states."""
        if not isinstance(window, MultimodalWindow):
            return True
        if row not in self._only_embeddings:
            self._encoded(window, row)
        return self._only_embeddings[row]

    def release_encoder(self) -> None:
        self._encoder = None
        self._processor = None

    def _encoded(self, window: MultimodalWindow, row: int) -> EncodedImages:
        if row in self._only_embeddings:
            return EncodedImages(**from_bytes(self.store[row]))
        self._encoder = self._encoder or ImageEncoder(self.loader)
        self._processor = self._processor or Tokenizer(self.loader.meta_model).image_processor
        images = [open_image(image) for image in window.images]
        encoded = self._encoder.encode(self._processor.prompt_inputs(window.text, images, window))
        if window.position_ids:
            position_ids = torch.tensor(window.position_ids, device="cpu")
            encoded.arguments["position_ids"] = position_ids[:, None, : len(window)]
        self.store[row] = to_bytes(vars(encoded))
        has_more = encoded.arguments.keys() - {"input_ids", "inputs_embeds"}
        self._only_embeddings[row] = not (has_more or encoded.two_way_masks)
        return encoded
