"""--push-to-hub, through the hub's own client, to a stand-in."""

import shlex
from dataclasses import replace

import pytest
from huggingface_hub.cli.hf import app as hf

import snugfit
from snugfit.compression.upload import Upload
from snugfit.evaluation.verification.limits import LIMITS
from tests.helpers.writable_hub import files_of, writable_hub  # noqa: F401

RTN = {"scheme": "W8A16", "algorithm": "rtn", "progress": False}


@pytest.fixture
def hub(writable_hub):  # noqa: F811
    return writable_hub


def test_a_model_that_passed_is_uploaded_privately_without_the_users_files(hub, llama, compressed, out, cli):
    snugfit.convert(compressed, out, format="compressed-tensors", progress=False)
    (out / "notes.txt").write_text("mine")
    flags = ["--scheme", "W8A16", "--algorithm", "rtn", "--overwrite", "--push-to-hub", "team/small"]
    done = cli("compress", llama, out, *flags)
    assert done.status == 0 and "team/small, which is private" in done.err

    repository = hub.repositories["team/small"]
    written = files_of(out)
    assert written.pop("notes.txt") == b"mine"
    assert repository.private and repository.files == written | {".gitattributes": b""}
    card = written["README.md"].decode()
    assert "`snugfit run team/small`" in card and "push-to-hub" not in card
    assert snugfit.verify("team/small", progress=False).passed


def test_a_gguf_joins_others_in_a_public_repository_if_that_is_asked_for(hub, llama, tmp_path):
    hub.add("me/small", {"other.gguf": b"GGUF"})
    out = tmp_path / "small.gguf"
    snugfit.compress(llama, out, push_to_hub="me/small", public=True, **RTN | {"scheme": "Q8_0"})
    assert hub.repositories["me/small"].files == {"other.gguf": b"GGUF", "small.gguf": out.read_bytes()}
    with pytest.raises(snugfit.InputError, match=r"already holds small\.gguf"):
        Upload.checked("me/small", True, out, overwrite=False)


def test_a_model_that_failed_is_not_uploaded(hub, llama, out, monkeypatch, caplog):
    for precision, limits in LIMITS.items():
        monkeypatch.setitem(LIMITS, precision, replace(limits, kl=0))
    assert not snugfit.compress(llama, out, push_to_hub="me/small", **RTN).passed
    assert not hub.repositories and "nothing is uploaded" in caplog.text
    assert "me/small" not in (out / "README.md").read_text()


@pytest.mark.parametrize(
    ("options", "token", "message"),
    [
        ({"push_to_hub": "small"}, {}, "takes OWNER/NAME"),
        ({"push_to_hub": "me/sm all"}, {}, "takes OWNER/NAME"),
        ({"push_to_hub": True}, {}, "takes OWNER/NAME"),
        ({"public": True}, {}, "goes with --push-to-hub"),
        ({"push_to_hub": "watched/small"}, {}, "only under me, team"),
        ({"push_to_hub": "me/small"}, {"role": "read"}, "may not write"),
        (
            {"push_to_hub": "team/small"},
            {"fineGrained": {"scoped": [{"entity": {"name": "me"}, "permissions": ["repo.write"]}]}},
            "may not write",
        ),
        ({"push_to_hub": "me/public", "overwrite": True}, {}, "exists and is public"),
        ({"push_to_hub": "me/private", "public": True}, {}, "exists and is private"),
        ({"push_to_hub": "me/private"}, {}, "already holds config.json"),
    ],
)
def test_what_would_stop_the_upload_stops_the_run_first(hub, llama, out, fails_before_output, options, token, message):
    hub.add("me/public", {})
    hub.add("me/private", {"config.json": b"{}"}, private=True)
    hub.account["auth"]["accessToken"] |= token
    with pytest.raises(snugfit.InputError, match=message):
        snugfit.compress(llama, out, **options, **RTN)
    assert len(hub.repositories) == 2


@pytest.mark.parametrize(("token", "message"), [("", "needs a token"), ("expired", "token was refused")])
def test_a_missing_or_stale_token_is_named(hub, out, monkeypatch, token, message):
    monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises(snugfit.InputError, match=message):
        Upload.checked("me/small", False, out, overwrite=False)


def test_a_repository_that_became_public_during_the_run_gets_nothing(hub, compressed):
    upload = Upload.checked("me/small", False, compressed, overwrite=False)
    hub.add("me/small", {})
    with pytest.raises(snugfit.SnugfitError, match=r"(?s)exists and is public.*Nothing was uploaded"):
        upload.send(has_passed=True)
    assert not hub.repositories["me/small"].files and not hub.large_files


def test_a_failed_upload_gives_a_command_that_does_the_same(hub, compressed):
    old = {"model-00001-of-00002.safetensors": b"old", "model.safetensors.index.json": b"{}", "evals.csv": b"1"}
    for name in ("me/direct", "me/retried"):
        hub.add(name, old, private=True)
    Upload.checked("me/direct", False, compressed, overwrite=True).send(has_passed=True)
    assert hub.repositories["me/direct"].files == files_of(compressed) | {"evals.csv": b"1"}

    hub.failing.add("commit")
    with pytest.raises(snugfit.SnugfitError, match="Storage quota exceeded") as failure:
        Upload.checked("me/retried", False, compressed, overwrite=True).send(has_passed=True)
    assert hub.repositories["me/retried"].files == old

    hub.failing.clear()
    program, *words = shlex.split(str(failure.value).splitlines()[-1])
    assert program == "hf"
    hf(words, standalone_mode=False)
    assert hub.repositories["me/retried"].files == hub.repositories["me/direct"].files
