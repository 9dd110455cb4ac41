"""Fills folders and reads them back. RTN and GGUF are the options that write a model most quickly."""

from pathlib import Path

RTN = {"algorithm": "rtn", "scheme": "W8A16", "progress": False}
GGUF = {"format": "gguf", "allow_lossy": True, "progress": False}


def fill(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def files_of(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def names_in(folder):
    return {path.name for path in Path(folder).iterdir()}
