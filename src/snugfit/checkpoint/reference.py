"""A model's name, with the options that say which model is meant."""

import os
from pathlib import Path
from typing import Self, TypeVar

Model = TypeVar("Model")


class ModelReference(str):
    """It is the name itself, so that code that only passes a name on need not know of the options."""

    revision: str | None
    base_model: str | None

    def __new__(cls, name: str, revision: str | None = None, base_model: str | None = None) -> Self:
        self = super().__new__(cls, name)
        self.revision = revision
        self.base_model = base_model
        return self


def reference(
    model: Model, revision: str | None = None, base_model: str | os.PathLike[str] | None = None
) -> Model | ModelReference:
    """Adds the options that are given to those that `model` already has."""
    if revision is None and base_model is None:
        return model
    # A Path is never a name on the hub, and its absolute form cannot be taken for one.
    if isinstance(base_model, os.PathLike):
        base_model = str(Path(base_model).expanduser().absolute())
    name = str(Path(model).expanduser().absolute()) if isinstance(model, os.PathLike) else str(model)
    return ModelReference(name, revision or revision_of(model), base_model or base_model_of(model))


def revision_of(model: object) -> str | None:
    return model.revision if isinstance(model, ModelReference) else None


def base_model_of(model: object) -> str | None:
    return model.base_model if isinstance(model, ModelReference) else None
