"""Fills the templates. Nothing in them depends on the machine or the time, so a repeated run writes the same bytes."""

import re
import shutil
import unicodedata
from collections.abc import Mapping
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import yaml
from jinja2 import Environment, PackageLoader, StrictUndefined, select_autoescape
from markupsafe import Markup

from snugfit.architectures.meta_model import MetaModel
from snugfit.checkpoint.copying import NEWER_SOURCE_CARD
from snugfit.checkpoint.record import CARD, REPORT_PAGE, SOURCE_CARD
from snugfit.compression.documents.origin import Origin, inherited_metadata
from snugfit.compression.documents.plots import heat_maps
from snugfit.compression.documents.summary import Summary
from snugfit.conversion.compatibility.plan import plan_for_engine
from snugfit.conversion.inspection import inspect
from snugfit.conversion.regrid import checked_against_data
from snugfit.utils.errors import InputError
from snugfit.utils.units import format_size

_CONTROL_CATEGORIES = ("Cc", "Cf", "Cs", "Zl", "Zp")  # Cf has the marks that reverse the direction of text
_TEMPLATES = {CARD: "card.md.jinja", REPORT_PAGE: "report.html.jinja"}


def write_documents(
    folder: Path,
    report: Mapping[str, Any],
    origin: Origin,
    source: MetaModel,
    side_files: list[Path],
    verified: MetaModel,
) -> None:
    """`verified` is the checkpoint in `folder`, or the one that its GGUF was made from."""
    source_card = _find_card(source.checkpoint.folder)
    source_card_name = _keep_source_card(folder, source_card, side_files)
    metadata = {}
    if source_card:
        metadata = inherited_metadata(source_card)
    elif source_card_name:
        metadata = inherited_metadata(folder / source_card_name)

    licence = metadata.get("license_name") or metadata.get("license", "")
    metadata |= _lineage(origin)
    metadata["tags"] = ["snugfit", report["format"]]

    context = {
        "report": report,
        "summary": Summary.of(report, verified),
        "origin": origin,
        "version": version("snugfit"),
        "model": origin.repository if origin.repository and report["passed"] else "MODEL",
        "page": REPORT_PAGE,
        "source_card": source_card_name,
        "front_matter": _front_matter(metadata),
        "licence": licence if isinstance(licence, str) else ", ".join(licence),
        "engines": {} if report["format"] == "gguf" else _engines(verified),
        "task": "image-text-to-text" if verified.takes_images else "text-generation",
        "maps": heat_maps(report, verified),
    }
    environment = _environment()
    for name, template in _TEMPLATES.items():
        text = environment.get_template(template).render(context)
        (folder / name).write_text(text, encoding="utf-8", errors="replace")


def _engines(written: MetaModel) -> dict[str, dict[str, Any]]:
    """Each engine's verdict, with the flags of the conversion that mends it. Only the scales show some losses."""
    engines = inspect(written.checkpoint.folder).engines
    for name, verdict in engines.items():
        verdict["flags"] = None
        if verdict["fix"]:
            with suppress(InputError):  # the scales rule it out
                plan = checked_against_data(written.checkpoint, plan_for_engine(written.catalog, name))
                verdict["flags"] = f"--for {name} --allow-lossy" if plan.losses else f"--for {name}"
    return engines


def _lineage(origin: Origin) -> dict[str, str]:
    """The hub lists a `quantized` model as a copy of its base, which one that was trained further is not."""
    if origin.is_on_hub and not origin.was_loaded:
        repository = origin.name.partition(":")[0]  # a GGUF's name ends in its type
        return {"base_model": repository, "base_model_relation": "quantized"}
    base = origin.base or origin
    if base.is_on_hub:
        return {"base_model": base.name.partition(":")[0], "base_model_relation": "finetune"}
    return {}


def _find_card(folder: Path) -> Path | None:
    for path in folder.iterdir():
        if path.name.lower() == CARD.lower() and path.is_file():
            return path
    return None


def _keep_source_card(folder: Path, source_card: Path | None, side_files: list[Path]) -> str | None:
    """Moves the copy of the source's card out of the new card's way, and returns the name that it has in `folder`."""
    has_older_card = Path(SOURCE_CARD) in side_files  # the source may have kept the card of its own source
    if not source_card or Path(source_card.name) not in side_files:
        return SOURCE_CARD if has_older_card else None
    name = NEWER_SOURCE_CARD if has_older_card else SOURCE_CARD
    (folder / source_card.name).unlink(missing_ok=True)
    shutil.copyfile(source_card, folder / name)
    return name


def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("snugfit.compression.documents"),
        autoescape=select_autoescape(["html.jinja"]),
        finalize=_finalize,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(size=format_size, figure=_figure, code=_code, fenced=_fenced, visible=_visible)
    return environment


def _finalize(value: object) -> str:
    """Every value passes here on its way into a document. Markup has several lines, which are visible already."""
    return value if isinstance(value, Markup) else _visible(str(value))


def _visible(text: str) -> str:
    """Replaces each control character with U+FFFD."""
    return "".join("\ufffd" if unicodedata.category(letter) in _CONTROL_CATEGORIES else letter for letter in text)


def _front_matter(metadata: Mapping[str, str | list[str]]) -> Markup:
    """Control characters are replaced first, because YAML would escape them and its readers would bring them back."""
    values: dict[str, str | list[str]] = {}
    for key, value in metadata.items():
        if isinstance(value, str):
            values[key] = _visible(value)
        else:
            values[key] = [_visible(item) for item in value]
    return Markup(yaml.safe_dump(values, sort_keys=False))


def _figure(value: float | None, format_spec: str) -> str:
    return "not finite" if value is None else format(value, format_spec)


def _code(text: object) -> str:
    """A code span, without the characters that would end it or its table cell."""
    return "`" + re.sub(r"[`|\s]+", " ", str(text)) + "`"


def _fenced(text: str, language: str) -> Markup:
    """A code block, whose fence is longer than any run of backticks in the text."""
    fence = "```" + max(re.findall("`+", text), default="")
    lines = [_visible(line) for line in text.strip().expandtabs().splitlines()]
    return Markup("\n".join([fence + language, *lines, fence]))
