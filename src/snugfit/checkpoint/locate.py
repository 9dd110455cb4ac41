"""From MODEL, a folder or a Hugging Face name, to a folder."""

import os
import re
from pathlib import Path

from snugfit.checkpoint.sidefiles import WEIGHT_COPIES
from snugfit.errors import InputError

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_NOT_NEEDED = [*WEIGHT_COPIES, "runs/*"]


def locate(model: str | os.PathLike[str]) -> Path:
    path = Path(model).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        raise InputError(f"{path} is a file. Give the folder that holds config.json.")
    if not isinstance(model, str) or not _HUB_NAME.fullmatch(model):
        raise InputError(f"{path}: no such folder, and it is not a Hugging Face name such as owner/model.")
    return _download(model)


def _download(name: str) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, ignore_patterns=_NOT_NEEDED))
    except Exception as error:  # the hub client raises its HTTP library's errors as well as its own
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise InputError(
            f"{name} is not a folder, and Hugging Face did not provide it: {cause}\n"
            "Check the name. A gated or private model needs `hf auth login`."
        ) from error
