import copy
import shutil

import mock_hub
import pytest
import studies
import tiny
import torch

from spellscope import Scope
from spellscope.models.model import Model


@pytest.fixture(scope="session")
def trained_network():
    return tiny.train(tiny.network(), 250)


@pytest.fixture(scope="session")
def trained_folder(trained_network, tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("trained"), trained_network)


@pytest.fixture(params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def device(request):
    return request.param


@pytest.fixture
def speller(trained_network, device):
    """A model that spells some of its words."""
    return Scope(Model(copy.deepcopy(trained_network).to(device)), tiny.tokenizer())


@pytest.fixture(scope="session")
def finished(trained_folder, tmp_path_factory):
    """A folder in which the whole workflow has run on the tiny model."""
    folder = studies.prepare(tmp_path_factory.mktemp("study"), trained_folder)
    (folder / "printed.txt").write_text(studies.snakemake(folder, studies.CONFIG))
    return folder


@pytest.fixture
def study(finished, tmp_path):
    """A copy of it to change, without Snakemake's own records."""
    ignored = shutil.ignore_patterns(".snakemake")
    return shutil.copytree(finished, tmp_path / "study", symlinks=True, ignore=ignored)


@pytest.fixture
def hub_server(monkeypatch, tmp_path):
    with mock_hub.serve_hub(monkeypatch, tmp_path / "cache") as server:
        yield server


def pytest_collection_modifyitems(items):
    """Start with the files that take longest, so that none is left to run alone at the end."""
    slowest = {"test_slurm", "test_integrity", "test_snakemake", "test_workflow", "test_faults"}
    items.sort(key=lambda item: (item.path.stem != "test_slurm", item.path.stem not in slowest))
