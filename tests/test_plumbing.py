"""The config, stored files and loading."""

import errno
import json
import re
import threading

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
import yaml
from safetensors.numpy import load
from safetensors.torch import load_file, save_file
from studies import MODEL, ROOT, changed

from spellscope import Scope, cli, store
from spellscope.config import Config, parse_config
from spellscope.errors import SpellscopeError, Unsupported
from spellscope.models import devices, hub


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"sead": 1}, "sead: unknown key"),
        ({"seed": "many"}, "seed: Input should be a valid integer"),
        ({"neurons": {"words": True}}, "neurons.words: should be a number"),
        ({"neurons": {"consensus": 75}}, "neurons.consensus"),
        ({"neurons": {"tolerance": float("nan")}}, "neurons.tolerance"),
        ({"probes": {"folds": 1}}, "probes.folds"),
        ({"positions": [0]}, r"positions\[0\]"),
        ({"positions": [1, 1]}, "position 1 is given twice"),
        ({"models": [MODEL | {"dtype": "float16"}]}, r"models\[0\].dtype"),
        ({"models": [MODEL, MODEL | {"name": "Tiny"}]}, "models: the name 'tiny' is given twice"),
        ({"models": [MODEL | {"name": "../up"}]}, "unfit for a folder name"),
        ({"models": [MODEL | {"name": "figures"}]}, "taken by the report"),
        ({"models": [MODEL | {"checkpoints": [{"step": 1}, {"step": 2}]}]}, "given twice"),
        ({"tasks": [{"models": ["tinny"]}]}, "models has no 'tinny'"),
        ({"tasks": [{"shots": 4}]}, "shots needs 4 words"),
        ({"tasks": [{"separator": "x"}]}, "separator holds a letter"),
        ({"dataset": {"alphabet": "greek"}}, "dataset.alphabet: should be one of"),
        ({"dataset": {"max_words": 4}}, "too few for probes.folds"),
    ],
)
def test_bad_configs_name_their_key(change, message):
    with pytest.raises(SpellscopeError, match=message):
        parse_config(changed(**change))


@pytest.mark.parametrize("path", sorted(ROOT.glob("config/**/*.yaml")), ids=lambda path: path.name)
def test_shipped_configs_are_valid(path):
    config = parse_config({"models": [MODEL]} | yaml.safe_load(path.read_text()))
    assert Config.model_validate_json(config.model_dump_json()) == config


def test_the_manual_names_every_key():
    schema, manual = Config.model_json_schema(), (ROOT / "config/README.md").read_text()
    keys = {key for part in [schema, *schema["$defs"].values()] for key in part["properties"]}
    assert not {key for key in keys if not re.search(rf"[`.]{key}[`.]", manual)}


def test_conda_environments_have_the_pinned_versions():
    pins = (ROOT / "constraints.txt").read_text().lower().split()
    for path in ROOT.glob("envs/*.yaml"):
        assert set(yaml.safe_load(path.read_text())["dependencies"][-1]["pip"]) <= set(pins)


def test_a_full_disk_leaves_the_old_file(tmp_path):
    path = tmp_path / "file"
    store.write_text(path, "old")
    with pytest.raises(OSError, match="space"), store.atomic(path) as partial:
        partial.write_text("ne")
        raise OSError(errno.ENOSPC, "No space left on device")
    assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]


def test_twin_writers_cannot_corrupt_a_cell(tmp_path):
    path = tmp_path / "cell"

    def write(value):
        for _ in range(20):
            store.write_arrays(path, {"x": np.full(200_000 * value, value)})

    write(1)
    twins = [threading.Thread(target=write, args=[value]) for value in (1, 2)]
    for twin in twins:
        twin.start()
    while any(twin.is_alive() for twin in twins):
        values = load(path.read_bytes())["x"]
        assert (values == len(values) // 200_000).all()


def test_non_finite_values_are_not_written(tmp_path):
    with pytest.raises(SpellscopeError, match="Non-finite"):
        store.write_table(tmp_path / "table", pd.DataFrame({"x": [1, np.nan]}))
    with pytest.raises(SpellscopeError, match="Non-finite"):
        store.write_arrays(tmp_path / "arrays", {"x": np.array([np.inf])})
    assert not list(tmp_path.iterdir())


def test_asking_for_a_gpu_never_falls_back():
    with pytest.raises(SpellscopeError, match="asked for 99 GPU"):
        devices.choose_device("cuda", 99)


def test_a_float16_checkpoint_is_not_run_in_float16(tmp_path, device):
    folder = tiny.save(tmp_path, tiny.network().half())
    scope = Scope.load(folder, device=device)
    assert (
        scope.model.dtype in (torch.float32, torch.bfloat16) and scope.model.device.type == device
    )
    assert list(scope.spell(["false"]).word) == ["false"]


@pytest.mark.parametrize(("offset", "dtype"), [(0, torch.bfloat16), (1000, torch.float32)])
def test_auto_drops_bfloat16_for_a_model_that_it_distorts(tmp_path, monkeypatch, offset, dtype):
    def on_native_hardware(name, _):
        return getattr(torch, name.replace("auto", "bfloat16"))

    monkeypatch.setattr("spellscope.models.loading.choose_dtype", on_native_hardware)
    network = tiny.network("gpt2", tie_word_embeddings=False)
    # As in GPT-2 itself, every logit has a large offset, which only float32 can carry.
    network.transformer.ln_f.bias.data[0], network.transformer.ln_f.weight.data[0] = 1, 0
    network.lm_head.weight.data[:, 0] = offset
    folder = tiny.save(tmp_path, network.bfloat16())
    assert Scope.load(folder).model.dtype == dtype
    assert Scope.load(folder, dtype="bfloat16").model.dtype == torch.bfloat16


def test_missing_weights_are_not_made_up(tmp_path):
    path = tiny.save(tmp_path) / "model.safetensors"
    kept = {name: weight for name, weight in load_file(path).items() if "1.mlp.up" not in name}
    save_file(kept, path, metadata={"format": "pt"})
    with pytest.raises(SpellscopeError, match="lacks weights"):
        Scope.load(tmp_path)


def test_remote_code_runs_only_on_request(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "code")
    )
    folder, ran = tiny.save(tmp_path / "model"), tmp_path / "ran"
    (folder / "own.py").write_text(
        f"open({str(ran)!r}, 'w').close()\n"
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        "class Config(LlamaConfig):\n    model_type = 'own'\n"
        "class Network(LlamaForCausalLM):\n    config_class = Config\n"
    )
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Network"}
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(config | {"model_type": "own", "auto_map": classes})
    )
    with pytest.raises(Unsupported, match="trust_remote_code"):
        Scope.load(folder)
    assert not ran.exists()
    assert len(Scope.load(folder, trust_remote_code=True).spell(["false"])) == 1 and ran.exists()


def test_a_pinned_model_is_found_without_the_network(monkeypatch):
    pinned = hub.pin(hub.Location("HuggingFaceTB/SmolLM2-135M", "main"))
    assert re.fullmatch("[0-9a-f]{40}", pinned.revision)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert (hub.cached_folder(pinned) / "config.json").is_file()


def test_init_keeps_what_is_there(tmp_path):
    (tmp_path / "config").mkdir()
    (tmp_path / "config/config.yaml").write_text("seed: 1")
    cli.init(tmp_path)
    assert (tmp_path / "config/config.yaml").read_text() == "seed: 1"
    assert "executor: slurm" in (tmp_path / "profiles/slurm/config.yaml").read_text()
