"""Works out what a checkpoint's tensors mean from its config and headers. Nothing here needs torch."""

from snugfit.formats.layouts.catalog import Catalog
from snugfit.formats.layouts.entry import Entry

__all__ = ["Catalog", "Entry"]
