"""Resolving and downloading a model while the Hub misbehaves."""

import re
from pathlib import Path

import huggingface_hub
import pytest
import tiny
from folders import load

from spellscope.errors import SpellscopeError
from spellscope.models import hub

NAME = "lab/tiny"
MAIN = hub.Location(NAME, "main")


@pytest.fixture
def checkpoint(hub_server, tmp_path):
    directory = tiny.save(tmp_path / "model")
    (directory / "notes.txt").write_text("a file that transformers does not read")
    hub_server.publish(NAME, directory)
    return directory


@pytest.mark.parametrize("status", [429, 503])
def test_transient_error_never_pins_the_cached_commit(hub_server, checkpoint, status):
    old_commit = hub.pin(MAIN).revision
    new_commit = hub_server.publish(NAME, tiny.save(checkpoint, tiny.network(seed=1)))
    hub_server.api_failures = [status] * 5
    with pytest.raises(SpellscopeError, match=f"HTTP {status}.*Try again later"):
        hub.pin(MAIN)
    hub_server.api_failures = [status]
    assert hub.pin(MAIN).revision == new_commit != old_commit


def test_unanswered_request_times_out(hub_server, checkpoint, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DOWNLOAD_TIMEOUT", 0.1)
    hub_server.api_failures = ["hang"] * 5
    with pytest.raises(SpellscopeError, match="did not answer within"):
        hub.pin(MAIN)


def test_cut_download_is_retried_and_then_named(hub_server, checkpoint):
    pinned = hub.pin(MAIN)
    hub_server.cut_downloads = 1000
    with pytest.raises(SpellscopeError, match="connection was cut"):
        hub.fetch_weights(pinned)
    hub_server.cut_downloads = 8  # more than huggingface_hub retries by itself
    hub.fetch_weights(pinned)
    actual, expected = (d / "model.safetensors" for d in (hub.cached_folder(pinned), checkpoint))
    assert actual.read_bytes() == expected.read_bytes()


@pytest.mark.parametrize("is_listed", [False, True])
def test_cache_that_transformers_filled_loads_offline(
    hub_server, checkpoint, monkeypatch, is_listed
):
    names = ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"]
    huggingface_hub.snapshot_download(NAME, allow_patterns=names)
    if is_listed:
        hub.list_files(hub.Location(NAME, hub_server.commits[NAME, "main"]))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert load(NAME).spell(["false"]).equals(load(checkpoint).spell(["false"]))


def test_pinned_model_needs_no_request(hub_server, checkpoint):
    pinned = hub.pin(MAIN)
    hub.fetch_weights(pinned)
    hub_server.requests.clear()
    hub.fetch_weights(hub.pin(pinned))
    assert not hub_server.requests


@pytest.mark.parametrize(("failures", "cause"), [([403], "gated"), ([], "no folder or Hub model")])
def test_error_omits_the_servers_text(hub_server, failures, cause):
    hub_server.api_failures = list(failures)
    with pytest.raises(SpellscopeError, match=cause) as caught:
        hub.pin(MAIN)
    assert "hf_secret" not in str(caught.value) and len(hub_server.requests) == 1


def test_offline_host_without_a_cache_is_told_so(hub_server, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(SpellscopeError, match="HF_HUB_OFFLINE is set"):
        hub.pin(MAIN)


def test_advice_for_a_damaged_download_works(hub_server, checkpoint):
    pinned = hub.pin(MAIN)
    hub.fetch_weights(pinned)
    weights = hub.cached_folder(pinned) / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(SpellscopeError, match="truncated or damaged") as caught:
        load(NAME)
    Path(re.search(r"Delete (\S+), then", str(caught.value))[1]).unlink()
    assert load(NAME).spell(["false"]).equals(load(checkpoint).spell(["false"]))
