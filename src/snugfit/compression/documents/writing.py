"""Fills the templates. Nothing in them depends on the machine or the time, so a repeated run writes the same bytes."""

import re
import shutil
import unicodedata
from collections.abc import Mapping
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
from snugfit.conversion.inspection import inspect
from snugfit.utils.units import format_size

_CONTROL_CATEGORIES = ("Cc", "Cf", "Cs", "Zl", "Zp")  # Cf has the marks that reverse the direction of text


def write_documents(
    folder: Path,
    report: Mapping[str, Any],
    origin: Origin,
    source: MetaModel,
    side_files: list[Path],
    proved: MetaModel,
) -> None:
    """`proved` is the checkpoint in `folder`, or the one that its GGUF was made from."""
    kept = SOURCE_CARD if Path(SOURCE_CARD) in side_files else None
    card = next(
        (path for path in source.checkpoint.folder.iterdir() if path.name.lower() == CARD.lower() and path.is_file()),
        None,
    )
    if card and Path(card.name) in side_files:
        kept = NEWER_SOURCE_CARD if kept else SOURCE_CARD  # the source may have kept its own source's
        (folder / card.name).unlink(missing_ok=True)
        shutil.copyfile(card, folder / kept)
    metadata = inherited_metadata(card or folder / str(kept)) if card or kept else {}
    licence = metadata.get("license_name") or metadata.get("license", "")
    lineage = {"base_model": origin.name, "base_model_relation": "quantized"} if origin.is_on_hub else {}
    facts = {
        **{"report": report, "origin": origin, "version": version("snugfit"), "page": REPORT_PAGE, "source_card": kept},
        "front_matter": _front_matter({**metadata, **lineage, "tags": ["snugfit", report["format"]]}),
        "licence": licence if isinstance(licence, str) else ", ".join(licence),
        "engines": {} if report["format"] == "gguf" else inspect(folder).engines,
        "task": "image-text-to-text" if proved.family.has_vision_encoder else "text-generation",
        "maps": heat_maps(report, proved),
    }
    templates = Environment(
        loader=PackageLoader("snugfit.compression.documents"),
        autoescape=select_autoescape(["html.jinja"]),
        finalize=_printed,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters |= {"size": format_size, "figure": _figure, "code": _code, "fenced": _fenced, "visible": _visible}
    for name, template in (CARD, "card.md.jinja"), (REPORT_PAGE, "report.html.jinja"):
        (folder / name).write_text(templates.get_template(template).render(facts), "utf-8", "replace")


def _printed(value: object) -> str:
    """Every value passes here on its way into a document. Markup is several lines, each of which has done so."""
    return value if isinstance(value, Markup) else _visible(str(value))


def _visible(text: str) -> str:
    return "".join("\ufffd" if unicodedata.category(letter) in _CONTROL_CATEGORIES else letter for letter in text)


def _front_matter(metadata: Mapping[str, str | list[str]]) -> Markup:
    """YAML would escape a control character, and its readers would bring it back."""
    values = {
        key: _visible(value) if isinstance(value, str) else list(map(_visible, value))
        for key, value in metadata.items()
    }
    return Markup(yaml.safe_dump(values, sort_keys=False))


def _figure(value: float | None, form: str) -> str:
    return "not finite" if value is None else format(value, form)


def _code(text: object) -> str:
    """A code span, less the characters that would end it or its table cell."""
    return "`" + re.sub(r"[`|\s]+", " ", str(text)) + "`"


def _fenced(text: str, language: str) -> Markup:
    fence = "```" + max(re.findall("`+", text), default="")
    lines = map(_visible, text.strip().expandtabs().splitlines())
    return Markup("\n".join([fence + language, *lines, fence]))
