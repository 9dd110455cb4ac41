"""--overwrite replaces a checkpoint's own files, and nothing of the user's is lost."""

import os
import shutil
import signal
from itertools import count
from pathlib import Path

import pytest

import snugfit
from snugfit.checkpoint.output import check_output, staged
from tests.helpers.folders import GGUF, RTN, files_of, fill, names_in
from tests.helpers.tiny import edit_json, edit_tensors, make_model

MINE = {
    name: f"my {name}".encode()
    for name in ("notes.md", ".git/HEAD", "evals/mmlu.json", "run.py", "other.gguf", "model.gguf", "recipe.yaml")
}
OLD = {
    "config.json": b'{"model_type": "old"}',
    "model-00001-of-00001.safetensors": b"old weights",
    "additional_chat_templates/tools.jinja": b"old template",
}
NEW = {"config.json": b'{"model_type": "new"}', "model.safetensors": b"new weights", "README.md": b"new card"}


def overwrite(out, files=NEW):
    with staged(out, overwrite=True) as folder:
        fill(folder, files)


@pytest.mark.parametrize(
    "files",
    [
        {"thesis.docx": b""},
        {"config.json": b'{"model_type": "llama"}', "tokenizer.json": b"{}"},
        {"config.json": b'{"port": 80}', "model.safetensors": b""},
        {"config.json": b'{"model_type": "llama"}', "embeddings.safetensors": b"", "optimizer.pt": b""},
        {"model.gguf": b"GGUF", "other.gguf": b"GGUF"},
        {"snugfit.json": b"{}"},
        {"snugfit.json": b'{"version": 1, "crc32": {"a": 1}}', "config.json": b'{"port": 80}'},
    ],
    ids=lambda files: "+".join(files),
)
def test_a_folder_with_no_checkpoint_is_refused_by_each_command(llama, compressed, out, files):
    fill(out, files)
    for options in ({"format": "gptq"}, GGUF, {"refresh_from": llama}):
        with pytest.raises(snugfit.InputError, match="holds no checkpoint"):
            snugfit.convert(compressed, out, overwrite=True, **options)
    with pytest.raises(snugfit.InputError, match="holds no checkpoint"):
        snugfit.compress(llama, out, overwrite=True, **RTN)
    assert files_of(out) == files and names_in(out.parent) == {"out"}


def test_another_tools_checkpoint_goes_whole_and_the_users_files_stay(compressed, out, tmp_path):
    make_model(out, shard_size="200KB")
    edit_json(out / "config.json", auto_map={"AutoModel": "modeling_old.Old"})
    stale = ("quantize_config.json", "special_tokens_map.json", "tokenizer.model", "pytorch_model.bin")
    mine = {name: content for name, content in MINE.items() if name != "recipe.yaml"}
    fill(out, mine | dict.fromkeys(stale, b"{}") | {"modeling_old.py": b"", "additional_chat_templates/a.jinja": b""})
    for folder in (out, tmp_path / "fresh"):
        snugfit.convert(compressed, folder, format="awq", allow_lossy=True, overwrite=True, progress=False)
    assert files_of(out) == files_of(tmp_path / "fresh") | mine
    assert not (out / "additional_chat_templates").exists()


def test_what_snugfit_wrote_goes_unless_it_was_edited(llama, source, out, caplog):
    fill(source, {"LICENSE": b"old terms", "NOTICE": b"old notice", "README.md": b"old card", "data/a.csv": b"a"})
    snugfit.compress(source, out, copy="data", **RTN)
    fill(out, MINE | {"README.md": b"my card", "NOTICE": b"my notice"})
    assert snugfit.compress(llama, out, overwrite=True, **RTN).passed
    written = {*names_in(llama), "README.md", "snugfit.json", "snugfit-report.html"}
    others = {name: content for name, content in files_of(out).items() if name not in written}
    assert others == MINE | {"replaced/README.md": b"my card", "NOTICE": b"my notice"}
    assert "new model's way: README.md." in caplog.text and "no part of the new model: .git/, NOTICE," in caplog.text
    assert not out.with_name(".out.partial").exists()


def test_files_of_the_users_with_a_models_names_are_moved_and_not_deleted(llama, out):
    snugfit.compress(llama, out, **RTN)
    added = ("vocab.json", "merges.txt", "spm.model", "pytorch_model.bin", "additional_chat_templates/mine.jinja")
    edited = ("chat_template.jinja", "config.json", "snugfit-report.html")
    mine = {name: f"my {name}".encode() for name in (*added, *edited)}
    fill(out, mine | {"SOURCE_README.md": b"my card"})
    assert snugfit.compress(llama, out, overwrite=True, **RTN).passed
    assert files_of(out / "replaced") == mine
    assert (out / "SOURCE_README.md").read_bytes() == b"my card"


def test_weights_that_were_saved_over_snugfits_are_moved_and_not_deleted(compressed, out):
    shutil.copytree(compressed, out)
    edit_tensors(out, lambda tensors: tensors["model.norm.weight"].mul_(2))
    trained = (out / "model.safetensors").read_bytes()
    overwrite(out)
    assert files_of(out) == NEW | {"replaced/model.safetensors": trained}


def test_a_file_in_the_way_is_moved_and_never_over_another(out, tmp_path):
    adapter = {"adapter_config.json": b"{}", "adapter_model.safetensors": b"a week of training", "vocab.txt": b"words"}
    blocking = {"README.md/a": b"a folder", "docs": b"a file"}
    fill(out, OLD | adapter | blocking | {"replaced/README.md": b"an earlier one", "LICENSE": b"the same"})
    (out / "linked").symlink_to(fill(tmp_path / "elsewhere", {"a": b"mine"}))
    new = NEW | {"docs/a": b"new", "linked/a": b"new", "LICENSE": b"the same"}
    overwrite(out, new)
    moved = {f"replaced1/{name}": content for name, content in (adapter | blocking).items()}
    assert files_of(out) == new | moved | {"replaced/README.md": b"an earlier one"}
    assert (out / "replaced1/linked/a").read_bytes() == b"mine"


def test_an_index_cannot_claim_files_that_are_not_its_shards(out, tmp_path):
    index = b'{"weight_map": {"a": "../far.safetensors", "b": "notes.md", "c": "link/far.safetensors"}}'
    fill(out, OLD | MINE | {"model.safetensors.index.json": index})
    fill(tmp_path, {"far.safetensors": b"far"})
    (out / "link").symlink_to(tmp_path)
    overwrite(out)
    assert (tmp_path / "far.safetensors").exists() and (out / "notes.md").exists()


def test_weights_of_the_users_that_vllm_would_load_stay_with_a_note(out, caplog):
    overwrite(fill(out, OLD | {"probe.safetensors": b"mine"}))
    assert files_of(out) == NEW | {"probe.safetensors": b"mine"} and "vLLM would load probe.safetensors" in caplog.text


def killed_at_change(number, action):
    """Whether a child that ran the action was killed before it had changed that many names."""
    child = os.fork()
    if not child:
        changes = count()

        def dying(change):
            def run(*arguments, **keywords):
                if next(changes) == number:
                    os.kill(os.getpid(), signal.SIGKILL)
                return change(*arguments, **keywords)

            return run

        try:
            for name in ("rename", "unlink", "rmdir"):
                setattr(os, name, dying(getattr(os, name)))
            action()
        finally:
            os._exit(0)
    return os.WIFSIGNALED(os.waitpid(child, 0)[1])


def give_up(out):
    with pytest.raises(KeyboardInterrupt), staged(out, overwrite=True):
        raise KeyboardInterrupt


@pytest.mark.slow
def test_a_kill_at_any_point_loses_nothing_and_leaves_no_mix_of_two_models(out, llama):
    mine = {name: content for name, content in MINE.items() if name != "recipe.yaml"}
    before = OLD | mine | {"README.md": b"my card"}
    after = NEW | mine | {"replaced/README.md": b"my card"}
    for number in count():
        shutil.rmtree(out, ignore_errors=True)
        fill(out, before)
        if not killed_at_change(number, lambda: overwrite(out)):
            break
        found = files_of(out)
        assert mine.items() <= found.items() and b"my card" in found.values()
        assert "config.json" not in found or found in (before, after)
        check_output(out, llama, overwrite=True)
        killed_at_change(number // 2, lambda: give_up(out))  # so is the run that undoes it
        give_up(out)
        assert files_of(out) in (before, after)
        overwrite(out)
        assert files_of(out) == after and names_in(out.parent) == {"out"}
    assert number > 10 and files_of(out) == after


def test_an_error_while_publishing_brings_the_old_checkpoint_back(out, monkeypatch):
    def rename(path, target, rename=Path.rename):
        if target == out / "config.json" and path.parent.name == "new":
            raise PermissionError
        return rename(path, target)

    fill(out, OLD | MINE)
    monkeypatch.setattr(Path, "rename", rename)
    with pytest.raises(PermissionError):
        overwrite(out)
    assert files_of(out) == OLD | MINE and names_in(out.parent) == {"out"}


def test_a_linked_output_stays_a_link(out, tmp_path):
    out.symlink_to(fill(tmp_path / "real", OLD | {"notes.md": b"mine"}))
    overwrite(out)
    assert out.is_symlink() and files_of(tmp_path / "real") == NEW | {"notes.md": b"mine"}


def test_a_file_is_replaced_only_if_it_is_a_gguf(compressed, tmp_path):
    file = tmp_path / "model.gguf"
    file.symlink_to(tmp_path / "blob")
    file.write_bytes(b"a thesis")
    with pytest.raises(snugfit.InputError, match="is not a GGUF file"):
        snugfit.convert(compressed, file, overwrite=True, **GGUF)
    file.write_bytes(b"GGUF")
    done = snugfit.convert(compressed, file, overwrite=True, **GGUF)
    assert file.is_symlink() and file.stat().st_size == done.bytes


def test_a_gguf_folder_and_a_checkpoint_replace_each_other(compressed, out):
    snugfit.convert(compressed, out, **GGUF)
    fill(out, {"other.gguf": b"GGUF"})
    snugfit.convert(compressed, out, format="bf16", allow_lossy=True, overwrite=True, progress=False)
    assert not (out / "model.gguf").exists()
    fill(out, {"model.gguf": b"GGUF of mine"})
    snugfit.convert(compressed, out, overwrite=True, **GGUF)
    assert files_of(out).keys() == {"model.gguf", "snugfit.json", "other.gguf", "replaced/model.gguf"}


def test_a_source_whose_weights_are_links_into_the_output_is_refused(source, out):
    shutil.copytree(source, out)
    (source / "model.safetensors").unlink()
    (source / "model.safetensors").symlink_to(out / "model.safetensors")
    with pytest.raises(snugfit.InputError, match=r"would replace .*source/model\.safetensors"):
        snugfit.compress(source, out, overwrite=True, **RTN)


@pytest.mark.parametrize("name", ["new/draft.md", "model/sketch.stl", "journal/monday.txt", "lock"])
def test_a_work_dir_that_is_not_snugfits_is_left_alone(out, name):
    work_dir = fill(out.with_name(".out.partial"), {name: b"mine"})
    with pytest.raises(snugfit.InputError, match="holds something else"):
        overwrite(out)
    assert files_of(work_dir) == {name: b"mine"}


def test_a_failed_run_leaves_the_old_output_and_nothing_else(out):
    out.mkdir()
    (out / "old").write_text("kept")
    with pytest.raises(KeyboardInterrupt), staged(out) as folder:
        (folder / "new").write_text("half")
        raise KeyboardInterrupt
    assert [path.name for path in out.parent.rglob("*")] == ["out", "old"]


def test_an_output_set_aside_by_a_killed_run_comes_back(out):
    aside = out.with_name(".out.partial") / "old"
    aside.mkdir(parents=True)
    (aside / "model").write_text("kept")
    with pytest.raises(KeyboardInterrupt), staged(out):
        raise KeyboardInterrupt
    assert (out / "model").read_text() == "kept"


def test_two_runs_cannot_write_the_same_output(out):
    with staged(out) as folder:
        (folder / "first").touch()
        with pytest.raises(snugfit.InputError, match="Another snugfit run"), staged(out):
            pass
    assert (out / "first").exists()


@pytest.mark.parametrize("asked", [False, True])
def test_files_that_appear_during_a_run_are_kept_and_so_is_the_model(out, asked):
    with pytest.raises(snugfit.InputError, match=r"The model is in .*out\.new"), staged(out, asked) as folder:
        (folder / "model").touch()
        out.mkdir()
        (out / "mine").touch()
    assert (out / "mine").exists() and (out.with_name("out.new") / "model").exists()


def test_files_added_to_a_checkpoint_during_a_run_are_kept(out):
    with staged(fill(out, OLD), overwrite=True) as folder:
        fill(folder, NEW)
        fill(out, {"notes.md": b"late"})
    assert files_of(out) == NEW | {"notes.md": b"late"}
