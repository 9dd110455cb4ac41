"""Builds transformers' processor for a model's images, without its parts for video and audio."""

import copy
import inspect
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import transformers
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING, processor_class_from_name

from snugfit.checkpoint.jsonfile import read_json
from snugfit.checkpoint.llava import IMAGE_MARK
from snugfit.checkpoint.reader import Checkpoint
from snugfit.utils.errors import InputError

_FILES_THAT_NAME_THE_CLASS = ("processor_config.json", "preprocessor_config.json", "tokenizer_config.json")


def image_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """The image processor's config that transformers reads. It is empty if there is none."""
    return next(iter(stored_image_settings(checkpoint)), {})


def stored_image_settings(checkpoint: Checkpoint) -> list[dict[str, Any]]:
    """Either of two files may hold the config. Older releases of transformers read only the second."""
    folder = checkpoint.vision_encoder_folder or checkpoint.folder
    nested = _read_if_present(folder / "processor_config.json").get("image_processor")
    return [settings for settings in (nested, _read_if_present(folder / "preprocessor_config.json")) if settings]


def build_image_processor(checkpoint: Checkpoint, config: Any, settings: dict[str, Any]) -> Any:
    """transformers takes the one built on torchvision if that is installed, and otherwise the one built on PIL."""
    settings = copy.deepcopy(settings)
    if getattr(config, "image_grid_pinpoints", None):
        settings["image_grid_pinpoints"] = config.image_grid_pinpoints
    try:
        if checkpoint.vision_encoder_folder:
            return _original_llava_image_processor(checkpoint, settings)
        return transformers.AutoImageProcessor.from_pretrained(
            checkpoint.folder, config=config, processor_config=settings, trust_remote_code=False
        )
    except Exception as error:  # transformers raises many types for settings that it cannot use
        raise _unusable(checkpoint, error) from error


def build_processor(checkpoint: Checkpoint, model: Any, tokenizer: Any) -> Any:
    settings = image_settings(checkpoint)
    if not settings:
        folder = checkpoint.vision_encoder_folder or checkpoint.folder
        raise InputError(f"{folder} has no preprocessor_config.json, which says how to prepare an image.")
    image_processor = build_image_processor(checkpoint, model.config, settings)
    if checkpoint.vision_encoder_folder and IMAGE_MARK not in tokenizer.get_added_vocab():
        tokenizer = copy.deepcopy(tokenizer)
        tokenizer.add_tokens([IMAGE_MARK], special_tokens=True)

    stored_options = _read_if_present(checkpoint.folder / "processor_config.json")
    try:
        kind = _processor_class(checkpoint.folder, model.config)
        options = _implied_options(kind, model)
        options |= {key: value for key, value in stored_options.items() if value is not None}
        options |= dict.fromkeys(kind.get_attributes())
        options |= {"image_processor": image_processor, "tokenizer": tokenizer}
        options["chat_template"] = tokenizer.chat_template
        with suppress(AttributeError):  # a few read the settings of their other parts
            return _without_other_parts(kind, options)
        return kind.from_pretrained(checkpoint.folder, image_processor=image_processor, tokenizer=tokenizer)
    except Exception as error:
        raise _unusable(checkpoint, error) from error


def image_options(checkpoint: Checkpoint, config: Any) -> dict[str, Any]:
    """What the processor passes to its image processor. It overrides that one's config, and may turn tiling on."""
    try:
        return dict(getattr(_processor_class(checkpoint.folder, config), "images_kwargs", {}))
    except (ImportError, ValueError):  # the processor is missing, or needs torchvision
        return {}


def _processor_class(folder: Path, config: Any) -> Any:
    for name in _FILES_THAT_NAME_THE_CLASS:
        class_name = _read_if_present(folder / name).get("processor_class")
        kind = processor_class_from_name(class_name) if class_name else None
        if kind:
            return kind
    if type(config) not in PROCESSOR_MAPPING:
        raise ValueError("transformers has no processor for it")
    return PROCESSOR_MAPPING[type(config)]


def _implied_options(kind: Any, model: Any) -> dict[str, Any]:
    """Older checkpoints do not store what their processor needs to count an image's tokens."""
    parameters = inspect.signature(kind.__init__).parameters
    options = {}
    if "image_seq_len" in parameters and hasattr(model.base_model, "image_seq_len"):
        options["image_seq_len"] = model.base_model.image_seq_len
    if "num_additional_image_tokens" in parameters and hasattr(model.config.vision_config, "patch_size"):
        options["patch_size"] = model.config.vision_config.patch_size
        options["vision_feature_select_strategy"] = getattr(model.config, "vision_feature_select_strategy", None)
        class_tokens = [name for name, _ in model.named_parameters() if name.endswith("class_embedding")]
        options["num_additional_image_tokens"] = len(class_tokens)
    return options


def _without_other_parts(kind: Any, options: dict[str, Any]) -> Any:
    """The parts for video need torchvision, so they are None. transformers' check of each part's class is left out."""
    if getattr(kind, "is_dummy", False):
        kind()  # raises the error that names the missing package
    module = vars(sys.modules[kind.__module__])
    if module.get("num2words", str) is None:  # a package that is asked for at once, and used only for video
        module["num2words"] = str
    unchecked: Any = type(kind.__name__, (kind,), {"check_argument_for_proper_class": lambda *_: None})
    return unchecked.from_dict(options)


def _original_llava_image_processor(checkpoint: Checkpoint, settings: dict[str, Any]) -> Any:
    """The settings are those of CLIP. LLaVA's own code tiles or pads the image first."""
    settings = {key: value for key, value in settings.items() if not key.endswith(("_type", "_class"))}
    if "image_grid_pinpoints" in settings:
        return transformers.LlavaNextImageProcessorPil(**settings)
    settings["do_pad"] = checkpoint.stored_config.get("image_aspect_ratio") == "pad"
    return transformers.LlavaImageProcessorPil(**settings)


def _unusable(checkpoint: Checkpoint, error: Exception) -> InputError:
    cause = " ".join(str(error).split())
    if "torchvision" in cause.lower() and not transformers.utils.is_torchvision_available():
        return InputError(f"The images of {checkpoint.folder} need torchvision: pip install 'snugfit[vision]'.")
    return InputError(f"The processor for the images of {checkpoint.folder} cannot be built: {cause:.300}")


def _read_if_present(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}
