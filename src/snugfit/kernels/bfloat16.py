"""What a model in bfloat16 runs in, on a GPU that has no bfloat16."""

from pathlib import Path

import torch

from snugfit.checkpoint.record import read_record
from snugfit.utils.slow_path_log import SlowPathLog

MIN_FP16_HEADROOM = 4  # verification saw only a sample of text


def lacks_bfloat16(device: torch.device) -> bool:
    if device.type != "cuda" or torch.version.cuda is None:
        return False
    return torch.cuda.get_device_capability(device) < (8, 0)


def dtype_without_bfloat16(folder: Path, slow_paths: SlowPathLog) -> torch.dtype:
    """float16 if verification found room for it. Otherwise bfloat16, which torch emulates, and cannot overflow."""
    report = (read_record(folder) or {}).get("report")
    headroom = report.get("fp16_headroom") if isinstance(report, dict) else None
    if not isinstance(headroom, int | float):
        slow_paths.report("The model stays in bfloat16: it has no record of float16 headroom. Try --dtype float16.")
        return torch.bfloat16
    if headroom >= MIN_FP16_HEADROOM:
        slow_paths.report(f"The model runs in float16, with headroom of {headroom:,.1f} times: a GPU has no bfloat16.")
        return torch.float16
    slow_paths.report(f"The model stays in bfloat16: its float16 headroom is only {headroom:.2f} times.")
    return torch.bfloat16
