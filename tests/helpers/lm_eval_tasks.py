"""A small stand-in for GSM8K, where lm-eval's own task looks for it: in the working folder."""

import json

from tests.helpers.tiny import write_jsonl


def local_gsm8k(folder, monkeypatch):
    """Writes the dataset, with a separate cache so that it and the real one are never taken for each other."""
    monkeypatch.setenv("HF_DATASETS_CACHE", str(folder / "datasets"))
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", folder / "datasets")
    dataset_dir = folder / "openai/gsm8k"
    dataset_dir.mkdir(parents=True)
    data_files = []
    for split, numbers in {"train": range(20, 30), "test": range(12)}.items():
        problems = [{"question": f"{n} + 1?", "answer": f"#### {n + 1}"} for n in numbers]
        write_jsonl(dataset_dir / f"{split}.jsonl", problems)
        data_files.append({"split": split, "path": f"{split}.jsonl"})
    configs = [{"config_name": "main", "data_files": data_files}]
    (dataset_dir / "README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")
