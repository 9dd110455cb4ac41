"""Reads the columns of a Parquet file that may be used, in batches that fit the spare memory."""

from typing import Any

from snugfit.data.arrow import as_saved, columns_to_read
from snugfit.data.fields import refuse_repeats
from snugfit.data.pages import largest_pages
from snugfit.data.source import DataFile, Rows
from snugfit.utils.errors import DoesNotFitError, InputError
from snugfit.utils.units import format_size

_MAX_BATCH = 64
_PAGE_COPIES = 3  # as stored, unpacked, and decoded
_ROW_COPIES = 7  # in Arrow's growing buffer, and in Python at up to four bytes a character


def read_parquet(file: DataFile) -> Rows:
    import pyarrow
    import pyarrow.parquet

    number = 0
    try:
        # Without these two settings, pyarrow holds whole row groups in memory.
        with pyarrow.parquet.ParquetFile(file.path, pre_buffer=False, buffer_size=2**20) as table:
            names = table.schema_arrow.names
            refuse_repeats(names, file.column, f"{file.path}: ")
            columns = columns_to_read(table.schema_arrow, file.column)
            for group in range(table.num_row_groups):
                batch_size = _batch_size(file, table.metadata.row_group(group), columns, place=f"row {number + 1}")
                for batch in table.iter_batches(batch_size, row_groups=[group], columns=columns, use_threads=False):
                    if batch.nbytes > file.max_record:
                        raise file.too_long(f"row {number + 1}")
                    for row in batch.to_pylist():
                        number += 1
                        yield f"row {number}", as_saved(row, names)
    except InputError:
        raise
    except (pyarrow.ArrowException, OSError, ValueError, RecursionError) as error:
        place = f"{file.path}, row {number + 1}"
        raise InputError(f"{place}: not readable as Parquet ({error}). Export it again.") from error
    finally:
        pyarrow.default_memory_pool().release_unused()


def _batch_size(file: DataFile, group: Any, columns: list[str], place: str) -> int:
    """How many rows to read at once. Refuses a row group whose pages would not fit, before any is unpacked."""
    if not group.num_rows:
        return 1
    prefixes = tuple(f"{name}." for name in columns)
    chunks = [group.column(index) for index in range(group.num_columns)]
    chunks = [chunk for chunk in chunks if f"{chunk.path_in_schema}.".startswith(prefixes)]
    with file.path.open("rb") as stored:
        sizes = [largest_pages(stored, chunk) for chunk in chunks]
    page_bytes = sum(dictionary + data for dictionary, data in sizes)  # no row is larger than this
    mean_row_bytes = sum(chunk.total_uncompressed_size for chunk in chunks) // group.num_rows
    needed = _PAGE_COPIES * page_bytes + _ROW_COPIES * mean_row_bytes
    if needed > file.spare_memory:
        raise DoesNotFitError(
            f"{file.path}, from {place}: its pages need {format_size(needed)} of memory to be read, and "
            f"{format_size(file.spare_memory)} is spare. Split long records, write it with a smaller row_group_size "
            "or as .jsonl, or raise --max-memory."
        )
    rows_that_fit = file.max_record // max(page_bytes, 1)
    return max(1, min(_MAX_BATCH, rows_that_fit))
