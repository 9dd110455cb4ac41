"""One reader for each file type. They yield values as stored, and `SchemaReader` turns those into records."""

from snugfit.data.jsonfiles import read_json, read_json_lines
from snugfit.data.lengths import joined_pieces
from snugfit.data.parquet import read_parquet
from snugfit.data.source import DataFile, Rows
from snugfit.data.tables import read_table

TABLE_SUFFIXES = (".csv", ".tsv")


def read_text(file: DataFile) -> Rows:
    return (("text", piece) for piece in joined_pieces(file.pieces()))


READERS = {
    ".txt": read_text,
    ".text": read_text,
    ".md": read_text,
    ".jsonl": read_json_lines,
    ".ndjson": read_json_lines,
    ".csv": read_table,
    ".tsv": read_table,
    ".json": read_json,
    ".parquet": read_parquet,
}
