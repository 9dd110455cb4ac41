"""The sizes of a model's largest image."""

from typing import Any

from snugfit.architectures.spec import ModelSpec, VisionSpec
from snugfit.checkpoint.reader import Checkpoint


def vision_spec(model: Any, spec: ModelSpec, checkpoint: Checkpoint) -> VisionSpec:
    return VisionSpec(max_tokens=64, pixel_elements=2**20, encoder_elements=2**20, feature_elements=spec.hidden_size)
