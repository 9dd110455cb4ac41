"""`run` and `serve` refuse a model that failed its verification, until the user says otherwise."""

from argparse import ArgumentParser
from typing import Any

from snugfit.checkpoint.adapters.config import ADAPTER_CONFIG
from snugfit.checkpoint.described import DescribedCheckpoint
from snugfit.checkpoint.locate import locate
from snugfit.checkpoint.record import recorded_failure
from snugfit.utils.errors import InputError


def add_allow_failed(parser: ArgumentParser) -> None:
    parser.add_argument("--allow-failed", action="store_true", help="use a model that failed its verification")


def refuse_failed(model: str, options: dict[str, Any]) -> None:
    """Takes --allow-failed out of `options`. No weights are downloaded."""
    if options.pop("allow_failed", False):
        return
    folder = locate(model, weights=False)
    if (folder / ADAPTER_CONFIG).is_file():  # the record is its base's
        folder = DescribedCheckpoint(model, separate_vision_encoder=False).folder
    failure = recorded_failure(folder)
    if failure:
        raise InputError(f"{model} failed its verification. {failure[0]}\nPass --allow-failed to use it all the same.")
