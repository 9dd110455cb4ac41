"""Writes the archive that test_stored.py reads. Run it with a Python that imports the older snugfit:

PYTHON tests/stored/write.py tests/stored/9e0197b.tar.xz
"""

import json
import sys
import tarfile
import tempfile
from contextlib import chdir, suppress
from pathlib import Path
from unittest.mock import patch

from safetensors.torch import save_file

import snugfit
from snugfit.compression.journal import Journal

sys.path.insert(0, str(Path(__file__).parents[2]))
from tests.helpers.tiny import make_model, random_ids, write_jsonl

COMMON = {"samples": 4, "seq_len": 24, "progress": False}
RUNS = {
    "data": {"data": "data.jsonl", "group_size": 32},
    "own-text": {"group_size": 32},
    "bits": {"data": "data.jsonl", "bits": 6.5},
    "w4a8": {"data": "data.jsonl", "scheme": "W4A8", "group_size": 32},
    "gguf": {"data": "data.jsonl", "format": "gguf"},
}
REAL_WRITE = Journal.write


def write_until_second_block(journal, name, entry):
    if name == "block-2":
        raise KeyboardInterrupt
    REAL_WRITE(journal, name, entry)


def without_owner(entry):
    entry.uid = 0
    entry.gid = 0
    entry.uname = ""
    entry.gname = ""
    return entry


def write_source():
    source = make_model(Path("source"), hidden_size=32, intermediate_size=64)
    (source / "logs").mkdir()
    for name in (".env", "logs/train.log", "LICENSE", "README.md", "pytorch_model.bin"):
        (source / name).write_text(f"This is {name}.\n")
    return source


def write_interrupted_runs(source):
    for name, options in RUNS.items():
        with patch.object(Journal, "write", write_until_second_block), suppress(KeyboardInterrupt):
            snugfit.compress(source, name, **options, **COMMON)


def write_finished_runs(source):
    for name in ("data", "w4a8"):
        snugfit.compress(source, f"finished-{name}", **RUNS[name], **COMMON)
        with snugfit.load(f"finished-{name}", dtype="float32") as model:
            save_file({"logits": model.logits(random_ids(8))}, f"finished-{name}.safetensors")


def main(archive):
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        source = write_source()
        write_jsonl(Path("data.jsonl"), [{"text": f"{n} times {n} is {n * n}. " * 3} for n in range(12)])
        write_interrupted_runs(source)
        write_finished_runs(source)
        Path("runs.json").write_text(json.dumps({name: options | COMMON for name, options in RUNS.items()}))
        with tarfile.open(archive, "w:xz") as tar:
            for path in sorted(Path().iterdir()):
                tar.add(path, filter=without_owner)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
