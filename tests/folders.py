"""Checkpoint folders, and ways to spoil them."""

import json

import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file

from spellscope import Scope
from spellscope.config import ModelEntry
from spellscope.errors import SpellscopeError
from spellscope.models.checkpoint import check_checkpoint
from spellscope.models.places import find_places

POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"
TOKENS = torch.arange(2, 22)[None]


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(path, add=None, drop=None):
    kept = {name: t.clone() for name, t in load_file(path).items() if not (drop and drop in name)}
    save_file(kept | (add or {}), path, metadata={"format": "pt"})


def truncate(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def sharded(folder, network=None, size="60KB"):
    (network or tiny.network()).save_pretrained(folder, max_shard_size=size)
    tiny.tokenizer().save_pretrained(folder)
    return sorted(folder.glob("model-*"))


def check(folder, **settings):
    entry = ModelEntry(name="model", source=str(folder), **settings)
    places = find_places(entry, lambda _, place: place)
    return check_checkpoint(places["weights"], entry, places.get("adapter"))


def load(folder, **settings):
    return Scope.load(folder, device="cpu", dtype="float32", **settings)


def assert_refused(folder, cause, **settings):
    for call in (check, load):
        with pytest.raises(SpellscopeError, match=cause):
            call(folder, **settings)


@torch.no_grad()
def assert_loads_as(folder, network, tolerance=0.0, **settings):
    assert check(folder, **settings).tensors == "shapes"
    scope = load(folder, **settings)
    logits = scope.model.network(input_ids=TOKENS).logits
    wanted = network.eval()(input_ids=TOKENS).logits
    torch.testing.assert_close(logits, wanted, rtol=0, atol=tolerance + 1e-5)
    return scope
