"""The output is made for publishing: what goes into it from the source's folder, and the mark of a failed model."""

import json
import shutil

import gguf
import pytest

import snugfit
from snugfit.checkpoint.copying import SideFiles
from snugfit.checkpoint.reader import Checkpoint
from snugfit.checkpoint.record import changed_tensors, read_record, recorded_failure
from snugfit.conversion import destination
from snugfit.conversion.gguf.writer import PROBLEMS_KEY
from tests.helpers.folders import GGUF, RTN, files_of, fill, names_in
from tests.helpers.hub import NAME
from tests.helpers.tiny import edit_json, edit_tensors
from tests.helpers.vision import original_llava

NEEDED = [
    "LICENSE",
    "LICENSE.APACHE2",
    "LICENSES/MIT.txt",
    "MODEL_LICENSE.md",
    "Notice.txt",
    "THIRD_PARTY_NOTICES.txt",
    "USE_POLICY.md",
    "additional_chat_templates/tools.jinja",
    "licence-model.pdf",
    "tokenizer.model.v3",
]
PRIVATE = [".env", "train.jsonl", "train.py", "wandb/debug.log", "license_plates.txt", "LICENSE_KEY.txt", "license.key"]
LEFTOVERS = ["tokenizer_train.txt", "tokenizer.json.bak", "checkpoint-5/tokenizer.json", "optimizer.pt"]
ABOUT_WEIGHTS = [
    "recipe.yaml",
    "hf_quant_config.json",
    "quantization_config.json",
    "SHA256SUMS",
    "consolidated.safetensors",
    "model-00001-of-00002.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
]
REASONS = ["KL to the source is 4.48.", "It loops."]
COMMANDS = {
    "compress": lambda model, out, **options: snugfit.compress(model, out, **RTN, **options),
    "convert": lambda model, out, **options: snugfit.convert(model, out, format="bf16", progress=False, **options),
    "refresh": lambda model, out, **options: snugfit.convert(model, out, refresh_from=model, **options),
}


def copied(folder, *patterns):
    return {path.as_posix() for path in SideFiles.of(Checkpoint(folder), patterns).paths}


def mark_as_failed(folder):
    record = read_record(folder) or {"version": 1, "crc32": {}}
    (folder / "snugfit.json").write_text(json.dumps(record | {"report": {"passed": False, "problems": REASONS}}))
    return folder


def problems_in(file):
    return gguf.GGUFReader(file).fields[PROBLEMS_KEY].contents()


@pytest.mark.parametrize("command", COMMANDS)
def test_only_what_the_model_needs_is_copied_and_the_rest_is_listed_once(source, out, llama, caplog, command):
    unneeded = [name for name in ABOUT_WEIGHTS if command != "refresh" or "quant" not in name]
    fill(source, dict.fromkeys([*NEEDED, *PRIVATE, *LEFTOVERS, *unneeded, "evals/mmlu.json"], b"{}"))
    (source / "dataset").symlink_to(llama)
    (source / "dangling").symlink_to("nowhere")
    COMMANDS[command](source, out, copy=["evals/*.json"])
    documents = {"README.md", "snugfit.json", "snugfit-report.html"}
    assert files_of(out).keys() - documents == {*names_in(llama), *NEEDED, "evals/mmlu.json"}
    [note] = [message for message in caplog.messages if "Leaving out" in message]
    assert all(name in note for name in (".env", "checkpoint-5/", "dangling", "recipe.yaml", "--copy"))


def test_the_list_of_what_is_left_out_is_bounded(source, caplog):
    fill(source, {f"step-{number:03}.log": b"" for number in range(500)})
    SideFiles.of(Checkpoint(source)).note_left_out()
    assert "step-019.log and 480 more." in caplog.text and len(caplog.text) < 600


def test_code_is_copied_as_the_configs_name_it_with_all_that_it_imports(source):
    code = {
        "modeling_x.py": b"import secrets\nfrom .layers.rope import Rope\nfrom . import (\n  cache,\n)",
        "layers/__init__.py": b"",
        "layers/rope.py": b"def f():\n    from ..maths import sine\n    from ...far import x",
        "maths.py": b"from .modeling_x import X",
        "cache.py": b"",
        "tokenization_x.py": b"VOCAB_FILES_NAMES = {'vocab_file': 'words.dat', 'other': '../far.py'}",
        "words.dat": b"",
        "images_x.py": b"",
    }
    before = copied(source)
    fill(source, code | {"secrets.py": b"", "layers/train.py": b"", "../far.py": b""})
    edit_json(source / "config.json", auto_map={"AutoModel": "owner/name--modeling_x.X", "AutoConfig": "absent.C"})
    edit_json(source / "tokenizer_config.json", auto_map={"AutoTokenizer": ["tokenization_x.T", None]})
    (source / "processor_config.json").write_text('{"image_processor": {"auto_map": {"Auto": "images_x.I"}}}')
    assert copied(source) - before == {*code, "processor_config.json"}
    (source / "cache.py").write_text("def (")
    with pytest.raises(snugfit.InputError, match=r"cache\.py is the model's code, and is not valid Python"):
        copied(source)


def test_patterns_are_a_shells_and_never_take_what_describes_the_weights(source):
    before = copied(source)
    fill(source, dict.fromkeys([".env", "a.csv", "b[1].txt", "data/b.csv", "data/.token", *ABOUT_WEIGHTS], b"{}"))
    assert copied(source, "*.csv", "b[1].txt") - before == {"a.csv", "b[1].txt"}
    assert copied(source, "**/*.csv") - before == {"a.csv", "data/b.csv"}
    assert copied(source, "*") - before == {"a.csv", "b[1].txt", "data/b.csv"}
    assert copied(source, ".env", "./data/") - before == {".env", "data/b.csv"}


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("*.tsv", "matches no file"),
        ("../*", "inside the model's folder"),
        ("recipe.yaml", "describes the source's weights"),
        ("config.json", "describes the source's weights"),
        ("far.txt", "outside the model's folder"),
    ],
)
def test_a_pattern_that_cannot_be_followed_is_refused_before_any_work(
    source, out, fails_before_output, pattern, message
):
    fill(source, {"recipe.yaml": b"", "../far.txt": b""})
    (source / "far.txt").symlink_to("../far.txt")
    with pytest.raises(snugfit.InputError, match=message):
        snugfit.compress(source, out, copy=pattern)


@pytest.mark.parametrize(("target", "message"), [("../far", "outside"), (".env", "hidden"), ("LICENSE", "broken link")])
def test_a_link_under_a_needed_name_publishes_no_private_file(source, target, message):
    fill(source, {".env": b"", "../far": b""})
    (source / "LICENSE").symlink_to(target)
    with pytest.raises(snugfit.InputError, match=message):
        copied(source)


@pytest.mark.parametrize("blobs", ["models--owner--name/blobs", "blobs/ab"])
def test_files_may_be_links_into_the_hub_cache(llama, tmp_path, blobs):
    snapshot = shutil.copytree(llama, tmp_path / "models--owner--name/snapshots/1234")
    (snapshot / "LICENSE").symlink_to(fill(tmp_path / blobs, {"abcd": b""}) / "abcd")
    assert "LICENSE" in copied(snapshot)


@pytest.mark.parametrize("command", ["compress", "convert"])
def test_files_that_are_asked_for_are_fetched_from_the_hub(hub, out, command):
    hub.files |= {"assets/logo.png": b"logo", "evals/a/b.csv": b"scores"}
    COMMANDS[command](NAME, out, copy=["assets/", "**/*.csv"])
    assert files_of(out).items() >= {("assets/logo.png", b"logo"), ("evals/a/b.csv", b"scores")}
    assert "demo.mp4" not in hub.sent


@pytest.mark.slow
@pytest.mark.parametrize("command", COMMANDS)
def test_no_path_of_the_trainers_machine_is_published(source, out, command):
    edit_json(source / "config.json", _name_or_path="runs/ann", a_config={"data_dir": "C:\\ann", "model_name": "a/b"})
    edit_json(source / "tokenizer_config.json", name_or_path="/home/ann", merges_file="/home/ann/merges.txt")
    COMMANDS[command](source, out)
    assert not any(b"ann" in (out / name).read_bytes() for name in ("config.json", "tokenizer_config.json"))
    assert json.loads((out / "config.json").read_text())["a_config"] == {"model_name": "a/b"}
    assert snugfit.verify(out, against=source, progress=False).passed


def test_a_link_that_a_gguf_does_not_copy_is_no_error(source, out, tmp_path):
    (source / "chat_template.jinja").rename(tmp_path / "template")
    (source / "chat_template.jinja").symlink_to(tmp_path / "template")
    snugfit.convert(source, out, **GGUF)
    assert names_in(out) == {"model.gguf", "snugfit.json"}


def test_a_gguf_folder_gets_the_licence_and_the_card_repeats_each_pattern(source, out, tmp_path, cli):
    fill(source, {"LICENSE": b"", "README.md": b"", "a.csv": b"", "b.tsv": b"", ".env": b""})
    patterns = ["--copy", "*.csv", "--copy", "b.tsv"]
    assert cli("compress", *patterns, source, out, "--algorithm", "rtn", "--format", "gguf").status == 0
    assert cli("convert", *patterns, source, tmp_path / "converted", "--format", "gguf").status == 0
    common = {"model.gguf", "snugfit.json", "LICENSE", "README.md", "a.csv", "b.tsv"}
    assert files_of(out).keys() == {*common, "SOURCE_README.md", "snugfit-report.html"}
    assert files_of(tmp_path / "converted").keys() == common
    assert "--copy '*.csv' --copy b.tsv" in (out / "README.md").read_text()
    assert "one GGUF file" in cli("convert", *patterns, source, tmp_path / "a.gguf", "--format", "gguf").err


@pytest.mark.parametrize("options", [{"format": "gptq"}, {"engine": "vllm"}, GGUF, {"refresh_from": None}], ids=str)
def test_a_failed_model_keeps_its_mark_through_convert(compressed, llama, out, tmp_path, caplog, options):
    failed = mark_as_failed(shutil.copytree(compressed, tmp_path / "failed"))
    options = {"refresh_from": llama} if "refresh_from" in options else options | {"allow_lossy": True}
    snugfit.convert(failed, out, **options)
    assert recorded_failure(out) == REASONS and f"marked as failed too: {REASONS[0]}" in caplog.text
    if (out / "model.gguf").exists():
        assert problems_in(out / "model.gguf") == REASONS
    else:
        assert read_record(out)["crc32"].keys() == Checkpoint(out).tensors.keys()
        assert not changed_tensors(Checkpoint(out), read_record(out))
    snugfit.convert(compressed, out, overwrite=True, **options)
    assert recorded_failure(out) == []


def test_the_original_llava_layout_keeps_its_mark(tmp_path, out):
    source = tmp_path / "llava"
    original_llava(source)
    snugfit.convert(mark_as_failed(source), tmp_path / "refreshed", refresh_from=source)
    snugfit.convert(tmp_path / "refreshed", out, engine="transformers", progress=False)
    assert recorded_failure(out) == REASONS and not changed_tensors(Checkpoint(out), read_record(out))


def test_a_gguf_file_that_compress_fails_holds_the_reasons(llama, tmp_path, monkeypatch):
    def faulty_write(writer, tensors, write=destination.write_tensors):
        write(writer, {name: t.flip(0) if "down_proj.weight_Q" in name else t for name, t in tensors.items()})

    monkeypatch.setattr(destination, "write_tensors", faulty_write)
    report = snugfit.compress(llama, tmp_path / "a.gguf", format="gguf", algorithm="rtn", progress=False)
    assert not report.passed and problems_in(tmp_path / "a.gguf") == report.problems


def test_compressing_a_failed_model_does_not_clear_its_mark(source, out):
    report = snugfit.compress(mark_as_failed(source), out, **RTN)
    assert not report.passed and REASONS[0] in recorded_failure(out)[0]


def test_a_model_that_an_older_release_passed_above_the_ceiling_has_failed(compressed, out, tmp_path):
    old = shutil.copytree(compressed, tmp_path / "old")
    edit_json(old / "snugfit.json", report={"passed": True, "kl": 0.75})
    assert recorded_failure(old) == []
    edit_json(old / "snugfit.json", report={"passed": True, "kl": 1.25})
    reason = "too lossy: KL to the source is 1.25, and the ceiling is 0.75."
    assert reason in snugfit.inspect(old).problems[0]
    snugfit.convert(old, out, format="gptq", allow_lossy=True, progress=False)
    assert reason in recorded_failure(out)[0]
    assert not snugfit.compress(old, tmp_path / "again", **RTN).passed


@pytest.mark.parametrize("command", COMMANDS)
def test_tensors_that_changed_since_they_were_written_are_refused(compressed, out, tmp_path, command):
    changed = shutil.copytree(compressed, tmp_path / "changed")
    edit_tensors(changed, lambda tensors: tensors["model.norm.weight"].mul_(2))
    with pytest.raises(snugfit.InputError, match=r"model\.norm\.weight has changed"):
        COMMANDS[command](changed, out)
    assert not out.exists()


@pytest.mark.parametrize("options", [{"format": "gptq"}, GGUF, {"refresh_from": None}], ids=str)
def test_a_failed_model_replaces_no_other_through_convert(compressed, llama, out, tmp_path, options):
    failed = mark_as_failed(shutil.copytree(compressed, tmp_path / "failed"))
    shutil.copytree(compressed, out)
    options = {"refresh_from": llama} if "refresh_from" in options else options | {"allow_lossy": True}
    with pytest.raises(snugfit.InputError, match=r"left as it was.*out\.failed"):
        snugfit.convert(failed, out, overwrite=True, **options)
    assert files_of(out) == files_of(compressed)
    assert recorded_failure(out.with_name("out.failed")) == REASONS


def test_licences_are_told_from_private_files_and_unusual_names_are_noted(source, caplog):
    unusual = [
        "LICENSE.model",
        "LICENSE.gemma",
        "LICENSE.apache",
        "LICENSE-CC-BY-4.0",
        "LICENSE-ACME",
        "Llama3_License.txt",
        "NVIDIA-Open-Model-License.pdf",
        "Gemma Terms of Use.txt",
        "Tongyi Qianwen LICENSE AGREEMENT",
        "ThirdPartyNotices.txt",
        "LICENSES/Zlib.txt",
    ]
    private = [
        "LICENSE_SERVER_TOKEN.txt",
        "LICENSE.ENV",
        "DRIVERS_LICENSE.pdf",
        "FISHING_LICENSE.pdf",
        "EVICTION NOTICE.pdf",
        "notices/layoffs.docx",
        "NOTICE/a.txt",
        "model_license.py",
        "LICENSES/key.txt",
    ]
    before = copied(source)
    fill(source, dict.fromkeys([*unusual, *private, "COPYING", "README.md"], b""))
    assert copied(source) - before == {*unusual, "COPYING", "README.md"}
    SideFiles.of(Checkpoint(source)).note_left_out()
    [note] = [message for message in caplog.messages if "as licences" in message]
    assert all(name in note for name in unusual)
    assert "COPYING" not in note and "README" not in note


def test_weights_in_other_folders_and_formats_are_not_copied_by_a_wildcard(source):
    never = ["original/consolidated.00.pth", "checkpoint-500/model.safetensors", "checkpoint-500/quantize_config.json"]
    if_named = ["onnx/model.onnx", "model.Q4_0.gguf", "head.safetensors", "checkpoint-500/config.json"]
    before = copied(source)
    fill(source, dict.fromkeys([*never, *if_named], b'{"quantization_config": {}}') | {"evals/config.json": b"{}"})
    assert copied(source, "*") - before == copied(source, "**") - before == {"evals/config.json"}
    assert copied(source, *if_named) - before == set(if_named)
    with pytest.raises(snugfit.InputError, match="Name it exactly"):
        copied(source, "onnx")
    for name in never:
        with pytest.raises(snugfit.InputError, match="describes the source's weights"):
            copied(source, name)
