"""A small stand-in for GSM8K, where lm-eval's own task looks for it: in the working folder."""

import json

from tests.helpers.tiny import write_jsonl


def local_gsm8k(folder, monkeypatch):
    """With a cache of its own, so that it and the real one are never taken for each other."""
    monkeypatch.setenv("HF_DATASETS_CACHE", str(folder / "datasets"))
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", folder / "datasets")
    (own := folder / "openai/gsm8k").mkdir(parents=True)
    for split, numbers in {"train": range(20, 30), "test": range(12)}.items():
        write_jsonl(own / f"{split}.jsonl", [{"question": f"{n} + 1?", "answer": f"#### {n + 1}"} for n in numbers])
    files = [{"split": split, "path": f"{split}.jsonl"} for split in ("train", "test")]
    (own / "README.md").write_text(f"---\nconfigs: {json.dumps([{'config_name': 'main', 'data_files': files}])}\n---\n")
