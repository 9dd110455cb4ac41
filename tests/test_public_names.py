"""The names that users' programs and stored files depend on. public_names.toml lists them, and only ever grows."""

import inspect
import json
import pkgutil
import re
import sysconfig
import tomllib
from importlib import metadata
from pathlib import Path

import pytest
import requests
import torch

import snugfit
from snugfit.cli.main import main
from snugfit.compression.journal import Journal
from snugfit.compression.modifiers import MODIFIERS
from snugfit.config.gguf_mixes import MIXES
from snugfit.config.presets import SCHEMES
from snugfit.config.settings import Settings
from snugfit.kernels.dispatch import kernels_for
from snugfit.kernels.reference import ReferenceKernels
from snugfit.utils.slow_path_log import SlowPathLog
from tests.helpers.serving import in_thread
from tests.helpers.tiny import MOE_FAMILIES, QUICK, make_model
from tests.helpers.vision import original_llava

PINNED = tomllib.loads(Path(__file__).with_name("public_names.toml").read_text())


def assert_pinned(section, found):
    """Names may be added freely."""
    missing = {key: sorted(set(names) - set(found[key])) for key, names in PINNED[section].items()}
    assert missing == {key: [] for key in missing}


def public_attributes(value):
    return [name for name in dir(value) if not name.startswith("_")]


def test_the_python_api(compressed):
    found = {"snugfit": snugfit.__all__, "memory": inspect.signature(Settings).parameters}
    for name in snugfit.__all__:
        value = getattr(snugfit, name)
        if inspect.isfunction(value):
            found[name] = inspect.signature(value).parameters
        else:
            found[name] = [*public_attributes(value), *getattr(value, "__dataclass_fields__", ())]
    with snugfit.load(compressed) as model:
        sampling = {"temperature": 1, "top_p": 1, "top_k": 5, "repetition_penalty": 1, "seed": 0}
        found["Model"] = public_attributes(model)
        found["Answer"] = public_attributes(model.generate("Hi", max_tokens=2, ignore_eos=True, **sampling))
        for method in ("chat", "generate", "stream", "logits"):
            found[f"Model.{method}"] = inspect.signature(getattr(model, method)).parameters
    assert_pinned("python", found)


def test_exit_statuses():
    found = {name: getattr(snugfit, name).exit_status for name in PINNED["exit_statuses"]}
    assert found == PINNED["exit_statuses"]


def test_commands_and_flags(capsys):
    found = {}
    for command in PINNED["flags"]:
        with pytest.raises(SystemExit):
            main([command, "--help"])
        options = capsys.readouterr().out.split("options:")[1].split("examples:")[0]
        headings = re.findall(r"^  (-\S.*?)(?:  |$)", options, re.MULTILINE)
        found[command] = re.findall(r"(?<!\S)-[\w-]+", " ".join(headings))
    assert_pinned("flags", found)


def test_schemes_recipe_keys_and_extras():
    found = {name: modifier.model_fields for name, modifier in MODIFIERS.items()}
    found["schemes"] = [*SCHEMES, *MIXES]
    found["extras"] = metadata.metadata("snugfit").get_all("Provides-Extra")
    assert_pinned("options", found)


def test_json_keys(cli, llama, compressed, out, tmp_path):
    commands = {
        "dry_run": ["compress", llama, out, "--dry-run"],
        "verify": ["verify", compressed, "--against", llama],
        "inspect": ["inspect", compressed],
        "convert": ["convert", compressed, out, "--format", "gptq"],
        "plan": ["plan", original_llava(tmp_path / "llava")],
        "run": ["run", compressed, "Hi", "--max-tokens", 2],
        "eval": ["eval", llama, compressed],
        "bench": ["bench", compressed, "--prompt-tokens", 8, "--decode-tokens", 2, "--rounds", 1],
    }
    found = {name: json.loads(cli(*argv, "--json").out) for name, argv in commands.items()}
    found["inspect.engines"] = found["inspect"]["engines"]
    found["inspect.engines.vllm"] = found["inspect"]["engines"]["vllm"]
    found["plan.devices"] = found["plan"]["devices"][-1]
    found["plan.devices.parts"] = found["plan.devices"]["parts"]
    found["eval.models"] = found["eval"]["models"][1]
    assert_pinned("json", found)


def test_stored_files(tmp_path, out, monkeypatch):
    source = make_model(tmp_path / "source", next(iter(MOE_FAMILIES)))
    (source / "README.md").write_text("A model.")
    steps = []
    write = Journal.write

    def write_and_note(journal, name, values):
        steps.append(name)
        write(journal, name, values)

    monkeypatch.setattr(Journal, "write", write_and_note)
    snugfit.compress(source, out, bits=5, **QUICK)
    record = json.loads((out / "snugfit.json").read_text())
    found = {
        "files": [path.name for path in out.iterdir()],
        "journal": steps,
        "record": record,
        "record.settings": record["settings"],
        "record.report": record["report"],
        "record.report.expert_tokens": next(iter(record["report"]["expert_tokens"].values())),
    }
    assert_pinned("stored", found)


def test_routes_request_fields_and_metrics(compressed):
    with in_thread(compressed) as api:
        api.complete("Hi", max_tokens=2)
        schema = requests.get(f"{api.url}/openapi.json", timeout=60).json()
        metrics = requests.get(f"{api.url}/metrics", timeout=60).text
    found = {"routes": schema["paths"], "metrics": re.findall(r"# TYPE (vllm:\w+)", metrics)}
    for route, methods in schema["paths"].items():
        body = methods.get("post", {}).get("requestBody")
        if body:
            name = body["content"]["application/json"]["schema"]["$ref"].rpartition("/")[2]
            found[route] = schema["components"]["schemas"][name]["properties"]
    assert_pinned("server", found)


def test_snugfit_isa_chooses_the_cpu_kernels(llama, monkeypatch):
    monkeypatch.setenv("SNUGFIT_ISA", "portable")
    with snugfit.load(llama, device="cpu") as model:
        assert model.kernels == "portable"


def test_snugfit_no_triton_gives_gpus_the_reference_kernels(monkeypatch):
    monkeypatch.setenv("SNUGFIT_NO_TRITON", "1")
    slow_paths = SlowPathLog()
    kernels = kernels_for(torch.device("cuda:0"), torch.float16, False, slow_paths)
    assert type(kernels) is ReferenceKernels
    assert "SNUGFIT_NO_TRITON is set" in slow_paths.sentences[0]


def test_snugfit_api_key_is_the_servers_key_unless_the_flag_gives_one(cli, llama, monkeypatch):
    keys = []

    def note_keys(model, config, service_config, *_):
        keys.append(service_config.api_keys)
        return True

    monkeypatch.setattr("snugfit.server.starting.serve", note_keys)
    monkeypatch.setenv("SNUGFIT_API_KEY", "from-the-environment")
    assert cli("serve", llama).status == 0
    assert cli("serve", llama, "--api-key", "from-the-flag").status == 0
    assert keys == [["from-the-environment"], ["from-the-flag"]]


def test_the_installed_pth_file_registers_a_model_of_lm_eval():
    """The file names its class in a string, which no rename or type check would follow."""
    from lm_eval.api.model import LM

    pth = Path(sysconfig.get_path("purelib"), "snugfit_lm_eval.pth").read_text()
    target = re.search(r'register\("snugfit", target="(.+?)"\)', pth)[1]
    assert issubclass(pkgutil.resolve_name(target), LM)
