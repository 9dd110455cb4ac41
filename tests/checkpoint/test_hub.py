"""Hub models, from a stand-in on the loopback address."""

import pytest
import transformers
from huggingface_hub import constants

import snugfit
from snugfit.checkpoint.locate import locate, locate_without_weights
from snugfit.checkpoint.remote import open_headers
from tests.helpers.hub import COMMIT, NAME, SPARE, Handler


def test_each_job_downloads_only_what_it_needs(hub, llama):
    hub.files["snugfit.json"] = b'{"version": 1, "crc32": {}}'
    assert open_headers(NAME).tensors.keys() == open_headers(llama).tensors.keys()
    assert hub.sent == {"config.json", "generation_config.json", "tokenizer_config.json", "snugfit.json"}
    locate_without_weights(NAME)
    assert hub.sent == hub.files.keys() - {*SPARE, "model.safetensors"}
    locate(NAME)
    assert hub.sent == hub.files.keys() - set(SPARE)


def test_only_the_shards_of_the_index_are_downloaded(hub):
    hub.files["part[1].safetensors"] = hub.files.pop("model.safetensors")
    hub.files["model.safetensors.index.json"] = b'{"weight_map": {"a": "part[1].safetensors"}}'
    locate(NAME)
    assert hub.sent == hub.files.keys() - set(SPARE)


def test_pickled_weights_are_downloaded_if_they_come_first(hub):
    del hub.files["model.safetensors"]
    locate(NAME)
    assert hub.sent.intersection(SPARE) == {"pytorch_model.bin"}


@pytest.mark.parametrize("is_offline", [True, False])
def test_the_cache_serves_when_the_hub_cannot_be_asked(hub, monkeypatch, caplog, is_offline):
    folder = locate(NAME)
    online = snugfit.inspect(NAME)
    hub.stop()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
    assert snugfit.inspect(NAME) == online
    assert locate(NAME) == locate(NAME, weights=False) == locate_without_weights(NAME) == folder
    assert ("Using the cache's copy" in caplog.text) != is_offline
    reason = "HF_HUB_OFFLINE is set" if is_offline else "cannot be reached"
    with pytest.raises(snugfit.InputError, match=reason):
        snugfit.inspect("owner/other")
    (folder / "model.safetensors").unlink()
    with pytest.raises(snugfit.InputError, match=f"The cache lacks weights of {NAME}.*{reason}"):
        snugfit.inspect(NAME)


@pytest.mark.parametrize(
    ("response", "token", "advice"),
    [
        ((403, "GatedRepo", "You are not in the authorized list."), "made-up", "Accept its terms at .*/owner/tiny.$"),
        ((401, "GatedRepo", "Access is restricted."), "", "Accept its terms.*hf auth login"),
        ((401, "RepoNotFound", "Invalid username or password."), "", "Check the name. A private model needs"),
        ((401, "", "Invalid credentials in Authorization header"), "made-up", "Your token was refused"),
        ((404, "RepoNotFound", "Repository not found"), "made-up", "Check the name, and that your account"),
        ((403, "", "Enable access to gated repositories in your token."), "made-up", "$"),
    ],
)
def test_an_http_error_gives_the_hubs_reason(hub, monkeypatch, response, token, advice):
    hub.error_response = response
    status, _, reason = response
    monkeypatch.setenv("HF_TOKEN", token)
    for command in (locate, snugfit.inspect):
        with pytest.raises(snugfit.InputError, match=f"(?s){status}: {reason}.*{advice}"):
            command(NAME)


def test_every_request_is_for_the_revision_that_was_named(hub, cli, llama, monkeypatch):
    revisions = set()
    answer_file = Handler.answer_file

    def record(handler, hub):
        revisions.add(handler.path.split("/")[4])
        answer_file(handler, hub)

    monkeypatch.setattr(Handler, "answer_file", record)
    for command in (["inspect"], ["plan"], ["run", "Hi", "--max-tokens", 1], ["verify"]):
        assert cli(command[0], NAME, *command[1:], "--revision", "v2").status == 0
    assert revisions == {"v2", COMMIT}
    assert "--revision is for a Hugging Face name" in cli("inspect", llama, "--revision", "v2").err


def test_what_is_no_checkpoint_costs_no_download(hub):
    del hub.files["config.json"], hub.files["tiny.gguf"]
    with pytest.raises(snugfit.InputError, match=r"has no config\.json"):
        snugfit.load(NAME)
    assert not hub.sent


def test_a_model_that_does_not_generate_costs_no_weights(hub, out):
    config = transformers.BertConfig(hidden_size=32, num_hidden_layers=1, num_attention_heads=2)
    config.architectures = ["BertForMaskedLM"]
    hub.files["config.json"] = config.to_json_string().encode()
    for command in (snugfit.load, snugfit.verify, lambda name: snugfit.compress(name, out)):
        with pytest.raises(snugfit.InputError, match="generate"):
            command(NAME)
    assert not [name for name in hub.sent if name.endswith(".safetensors")]
