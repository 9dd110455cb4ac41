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

pytest_plugins = ["tests.helpers.browser", "tests.helpers.hub", "tests.helpers.reference_checkpoints"]

os.environ["TRITON_INTERPRET"] = "1"  # tests/gpu_check.py is for real GPUs
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _imports_are_not_garbage():
    gc.freeze()  # closing a model collects, and would walk them each time
    yield
    gc.unfreeze()


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """Shared between tests. Take `source` to change it."""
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
    noise = torch.randint(256, (24, 40, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    Image.fromarray(noise.numpy()).save(tmp_path / "picture.png")
    return tmp_path / "picture.png"


@pytest.fixture
def no_work(monkeypatch):
    """Fails a test whose run gets as far as making its output folder."""
    monkeypatch.setattr("snugfit.compression.execution.claimed", lambda *_: pytest.fail("work began"))


@pytest.fixture
def cli(capsys):
    def run(*argv):
        capsys.readouterr()
        status = main([str(word) for word in argv])
        captured = capsys.readouterr()
        return SimpleNamespace(status=status, out=captured.out, err=captured.err)

    on_term = signal.getsignal(signal.SIGTERM)
    yield run
    signal.signal(signal.SIGTERM, on_term)
    logger = logging.getLogger("snugfit")
    logger.handlers, logger.propagate = [], True


@pytest.fixture(scope="session")
def shared():
    """Reference files that lie beside the checkout."""
    folder = Path(__file__).parents[2] / "shared"
    if not folder.is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("the reference files in ../shared are absent")
    return folder
