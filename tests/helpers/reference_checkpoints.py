"""Checkpoints from the formats' own writers, which lie in ../shared."""

import json
from pathlib import Path

import pytest
from safetensors.torch import load_file

MANIFEST = Path(__file__).parents[3] / "shared/checkpoints/manifest.json"
CASES = json.loads(MANIFEST.read_text()) if MANIFEST.exists() else [{"name": "absent"}]


@pytest.fixture(params=CASES, ids=lambda case: case["name"])
def case(request, shared):
    folder = shared / "checkpoints" / request.param["name"]
    inputs = load_file(f"{folder}.expected.safetensors")
    original = folder.with_name(request.param.get("original") or folder.name)
    return request.param | {"folder": folder, "logits": inputs.pop("logits"), "inputs": inputs, "original": original}
