"""The model that `compress` is given: a name, or a loaded model, which is written beside the output for the run."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from snugfit.checkpoint.output import check_disk, check_output, claimed, make_empty_dir
from snugfit.checkpoint.reference import reference
from snugfit.model.loaded.model import LoadedModel
from snugfit.utils.errors import InputError

PathLike = str | os.PathLike[str]
GivenModel = PathLike | LoadedModel


def given_model(
    model: Any, *, revision: str | None, base_model: PathLike | None, tokenizer: Any, processor: Any, copies: bool
) -> GivenModel:
    if isinstance(model, str | os.PathLike):
        if tokenizer is not None or processor is not None:
            raise InputError("tokenizer= and processor= go with a loaded model. A folder has its own.")
        return reference(model, revision, base_model)
    if revision or base_model or copies:
        raise InputError("revision=, base_model= and copy= go with a folder or a name, and not with a loaded model.")
    return LoadedModel(model, tokenizer, processor)


@contextmanager
def described(model: GivenModel) -> Iterator[PathLike]:
    """Yields a name that gives at least the model's config and tokenizer."""
    if not isinstance(model, LoadedModel):
        yield model
        return
    with tempfile.TemporaryDirectory() as folder:
        model.write_small_files(Path(folder))
        yield Path(folder)


@contextmanager
def on_disk(model: GivenModel, out: Path, overwrite: bool) -> Iterator[PathLike]:
    """Yields a name that gives the whole model.

    A loaded model's copy is not in the system's temporary folder, which is often small or in memory. Its place
    follows from `out`, so that the next run clears away what a killed one has left.
    """
    if not isinstance(model, LoadedModel):
        yield model
        return
    resolved = out.resolve()
    copy = resolved.with_name(f"{resolved.name}.source-{os.environ.get('RANK', 0)}")
    with claimed(copy) as work_dir:
        folder = make_empty_dir(work_dir / "model")
        try:
            check_output(out, model.original_folder or folder, overwrite, is_gguf=out.suffix == ".gguf")
            check_disk(out, model.weights.nbytes)
            yield model.write(folder)
        except InputError as error:  # it must not point to files that are about to go
            error.args = (re.sub(rf"{re.escape(str(folder))}/?[\w./-]*\w", "the loaded model", str(error)),)
            raise
        finally:
            shutil.rmtree(folder, ignore_errors=True)
