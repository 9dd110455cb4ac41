import gc
import logging
import os
import shutil
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import settings
from PIL import Image

import snugfit
from snugfit.cli.main import main
from tests.helpers.tiny import QUICK, make_model, write_jsonl

pytest_plugins = [
    "tests.helpers.browser",
    "tests.helpers.hub",
    "tests.helpers.ranks",
    "tests.helpers.reference_checkpoints",
]

os.environ["TRITON_INTERPRET"] = "1"  # tests/gpu_check.py is for real GPUs
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _imports_are_not_garbage():
    gc.freeze()  # closing a model runs the collector, which would scan every imported object each time
    yield
    gc.unfreeze()


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """All tests use this one folder. A test that changes the model takes `source`, which is a copy."""
    return make_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def compressed(llama, tmp_path_factory):
    out = tmp_path_factory.mktemp("compressed") / "w4a16"
    assert snugfit.compress(llama, out, group_size=32, **QUICK).passed
    return out


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    texts = [{"text": f"{n} times {n} is {n * n}. " * 9} for n in range(40)]
    return write_jsonl(tmp_path_factory.mktemp("data") / "data.jsonl", texts)


@pytest.fixture
def source(llama, tmp_path):
    return shutil.copytree(llama, tmp_path / "source")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def image(tmp_path):
    generator = torch.Generator().manual_seed(0)
    noise = torch.randint(256, (24, 40, 3), dtype=torch.uint8, generator=generator)
    path = tmp_path / "image.png"
    Image.fromarray(noise.numpy()).save(path)
    return path


@pytest.fixture
def fails_before_output(monkeypatch):
    """Fails a test whose run gets as far as making its output folder."""
    monkeypatch.setattr("snugfit.compression.execution.claimed", lambda *_: pytest.fail("work began"))


@pytest.fixture
def cli(capsys):
    def run(*argv):
        capsys.readouterr()
        status = main([str(word) for word in argv])
        captured = capsys.readouterr()
        return SimpleNamespace(status=status, out=captured.out, err=captured.err)

    sigterm_handler = signal.getsignal(signal.SIGTERM)
    yield run
    # main() changes these for the whole process.
    signal.signal(signal.SIGTERM, sigterm_handler)
    logger = logging.getLogger("snugfit")
    logger.handlers = []
    logger.propagate = True


@pytest.fixture(scope="session")
def shared():
    """Reference files that lie beside the checkout."""
    folder = Path(__file__).parents[2] / "shared"
    if not folder.is_dir():
        reason = "the reference files in ../shared are absent"
        if os.environ.get("CI"):
            pytest.fail(reason)
        pytest.skip(reason)
    return folder
