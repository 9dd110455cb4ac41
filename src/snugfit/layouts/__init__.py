"""What a checkpoint's tensors mean, told from its config and headers. Nothing here needs torch."""

from snugfit.checkpoint.reader import CONFIG, Checkpoint
from snugfit.errors import InputError
from snugfit.layouts import compressed_tensors
from snugfit.layouts.entry import Entry, Scheme

__all__ = ["Entry", "Scheme", "catalog"]


def catalog(checkpoint: Checkpoint) -> dict[str, Entry]:
    """Every stored tensor, gathered under the name that it would have in an unquantized checkpoint."""
    quantized = []
    if config := checkpoint.config.get("quantization_config"):
        method = config.get("quant_method") if isinstance(config, dict) else None
        if method != compressed_tensors.METHOD:
            raise InputError(
                f"{checkpoint.folder / CONFIG}: weights quantized by {method} cannot be read, only compressed-tensors."
            )
        quantized = compressed_tensors.entries(checkpoint, config)
    claimed = {name for entry in quantized for name in entry.tensors}
    plain = [Entry(name, tensor.shape, (name,)) for name, tensor in checkpoint.tensors.items() if name not in claimed]
    return {entry.name: entry for entry in [*plain, *quantized]}
