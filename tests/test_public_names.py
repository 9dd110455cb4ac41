"""The names that users' programs and stored files depend on. public_names.toml lists them, and only ever grows."""

import inspect
import json
import re
import tomllib
from importlib import metadata
from pathlib import Path

import pytest
import requests

import snugfit
from snugfit.cli.main import main
from snugfit.compression.journal import Journal
from snugfit.compression.modifiers import MODIFIERS
from snugfit.config.presets import SCHEMES
from snugfit.config.settings import Settings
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
    found["schemes"] = SCHEMES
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

    def noting(journal, name, values):
        steps.append(name)
        write(journal, name, values)

    monkeypatch.setattr(Journal, "write", noting)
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
        if body := methods.get("post", {}).get("requestBody"):
            name = body["content"]["application/json"]["schema"]["$ref"].rpartition("/")[2]
            found[route] = schema["components"]["schemas"][name]["properties"]
    assert_pinned("server", found)
