"""Float32 stays float32, and a failing device is reported with its cause."""

import pytest
import tiny
import torch

from spellscope.config import ProbeSettings
from spellscope.errors import SpellscopeError
from spellscope.measure import probes
from spellscope.models import devices
from spellscope.models.float32 import enforce_float32, is_tf32_enabled

ALLOCATION_ERRORS = [
    torch.OutOfMemoryError("CUDA out of memory."),
    torch.AcceleratorError("CUDA error: out of memory"),
    RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 1 bytes."),
    MemoryError(),
]


@pytest.fixture
def reduced_precision():
    torch.set_float32_matmul_precision("high")
    yield
    torch.set_float32_matmul_precision("highest")


def test_passes_disable_tf32_and_restore_it(reduced_precision, device):
    scope, observed = tiny.scope(device=device), {"forward": set(), "backward": set()}

    def record_precision(_, args, output):
        observed["forward"].add(is_tf32_enabled())
        if output.requires_grad:
            output.register_hook(lambda _: observed["backward"].add(is_tf32_enabled()))

    scope.model.network.model.layers[2].mlp.register_forward_hook(record_precision)
    scope.explain(tiny.WORDS[0])
    assert observed == {"forward": {False}, "backward": {False}}
    assert scope.model.provenance()["tf32"] == "off"
    assert is_tf32_enabled() and torch.get_float32_matmul_precision() == "high"


def test_results_ignore_the_callers_tf32_and_autocast(device):
    scope = tiny.scope(device=device, hidden_size=256)
    expected = scope.states(tiny.WORDS[:20], 3, 2)
    scope.model.forget()
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(device, torch.bfloat16):
            assert torch.equal(scope.states(tiny.WORDS[:20], 3, 2), expected)
            assert torch.is_autocast_enabled(device)
    finally:
        torch.set_float32_matmul_precision("highest")


def test_probes_disable_tf32(reduced_precision, monkeypatch):
    observed, train = [], probes.train
    monkeypatch.setattr(probes, "train", lambda *a: observed.append(is_tf32_enabled()) or train(*a))
    labels = torch.arange(20).numpy()
    problem = probes.Problem(torch.randn(20, 4), labels % 2, labels // 10)
    probes.Prober(ProbeSettings(max_epochs=1), 2).predict({0: problem})
    assert set(observed) == {False}


def test_precision_is_restored_after_an_error(reduced_precision):
    with pytest.raises(KeyError), enforce_float32():
        raise KeyError
    assert torch.backends.cuda.matmul.fp32_precision == "tf32"


@pytest.mark.parametrize("error", ALLOCATION_ERRORS, ids=repr)
def test_out_of_memory_is_not_an_engine_failure(error, monkeypatch):
    def raise_error(*_, **__):
        raise error

    scope = tiny.scope()
    monkeypatch.setattr("spellscope.models.fast.attend", raise_error)
    with pytest.raises(type(error)):
        scope.spell(tiny.WORDS[:1])
    assert scope.model.engine == "fast" and not scope.model.faults


@pytest.mark.parametrize("error", ALLOCATION_ERRORS, ids=repr)
def test_out_of_memory_halves_the_batch(error):
    def process_batch(batch):
        if len(batch) > 2:
            raise error
        return len(batch)

    assert list(devices.in_batches(range(8), 8, process_batch)) == [2] * 4


@pytest.fixture
def install_nvidia_smi(tmp_path, monkeypatch):
    """Mock a machine on which torch cannot initialize CUDA."""

    def raise_driver_error(*_, **__):
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12040).")

    def install(output):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{output}'\n")
        (tmp_path / "nvidia-smi").chmod(0o755)

    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch, "ones", raise_driver_error)
    return install


@pytest.mark.parametrize(
    "output", ["GPU 0: Tesla V100", "Failed to initialize NVML: Driver/library version mismatch"]
)
def test_unusable_gpu_stops_with_the_cause(install_nvidia_smi, monkeypatch, output):
    install_nvidia_smi(output)
    with pytest.raises(SpellscopeError, match="driver on your system is too old"):
        devices.choose_device("auto")
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    with pytest.raises(SpellscopeError, match="built without CUDA"):
        devices.choose_device("auto")
    assert devices.choose_device("cpu").type == "cpu"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert devices.choose_device("auto").type == "cpu"


def test_nvidia_smi_without_a_gpu_selects_the_cpu(install_nvidia_smi):
    install_nvidia_smi("No devices were found")
    assert devices.choose_device("auto").type == "cpu"
