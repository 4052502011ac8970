"""The device, the precision, and batches that fit."""

import ctypes
import gc
import math
import os
import platform
import re
import shutil
import subprocess
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch

from spellscope.config import Device, Dtype
from spellscope.errors import SpellscopeError
from spellscope.models.float32 import enforce_float32, is_tf32_enabled

_CPU_BATCH_BYTES = 1_400_000_000
_LEAST_GPU_BYTES = 12e9  # beside the weights, however small a process's share is
_CONTEXT_BYTES = 1e9  # what CUDA itself takes in a process
_gpu_budget = math.inf
OUT_OF_MEMORY_MESSAGE = re.compile(
    r"out of memory|OutOfMemoryError|_STATUS_ALLOC_FAILED|(can't|cannot) allocate|bad_alloc",
    re.IGNORECASE,
)
_NVIDIA_SMI_TIMEOUT_SECONDS = 60
_NO_VISIBLE_DEVICES = ("", "-1", "NoDevFiles")  # the last is set by SLURM


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` is a failed allocation, from torch, CUDA, cuBLAS, cuDNN or the CPU."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and bool(OUT_OF_MEMORY_MESSAGE.search(str(error)))


def _is_gpu_present() -> bool:
    """Return whether the NVIDIA driver has a GPU for this process, independently of torch."""
    if os.getenv("CUDA_VISIBLE_DEVICES") in _NO_VISIBLE_DEVICES or not shutil.which("nvidia-smi"):
        return False
    listing = subprocess.run(
        ["nvidia-smi", "--list-gpus"],
        capture_output=True,
        text=True,
        timeout=_NVIDIA_SMI_TIMEOUT_SECONDS,
    )
    # After a driver upgrade without a reboot, nvidia-smi reports a mismatch and lists nothing.
    pattern = r"^GPU \d|version mismatch|device handle for"
    return bool(re.search(pattern, listing.stdout + listing.stderr, re.MULTILINE))


def _find_cuda_error() -> str | None:
    """Return why a kernel cannot run on the first GPU, or None if it can."""
    if not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} was built without CUDA"
    try:
        torch.ones(1, device="cuda").add(1).item()
    except RuntimeError as error:
        return f"torch {torch.__version__} raised {str(error).strip().splitlines()[0]!r}"
    return None


def choose_device(device: Device, gpus: int = 1) -> torch.device:
    """Resolve `device`. `auto` selects the CPU only if the machine has no visible GPU."""
    if device == "cpu":
        return torch.device("cpu")
    gpu_count = torch.cuda.device_count()
    is_present = gpu_count > 0 or _is_gpu_present()
    if device == "auto" and not is_present:
        return torch.device("cpu")
    if is_present and (cause := _find_cuda_error()):
        raise SpellscopeError(
            f"This machine has a GPU that torch cannot use: {cause}. Check the driver and the GPU "
            "against docs/cluster.md, or set `device: cpu` to run on the CPU on purpose."
        )
    if gpu_count < gpus:
        raise SpellscopeError(
            f"This job asked for {gpus} GPU(s) and found {gpu_count}. Check the partition, or set "
            "`device: cpu` to run on the CPU on purpose."
        )
    return torch.device("cuda", 0)


def has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    cpu = Path("/proc/cpuinfo")
    # oneDNN alone also says yes where it emulates, and the flag alone where oneDNN is held back.
    native = cpu.exists() and "avx512_bf16" in cpu.read_text()
    return native and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def choose_dtype(dtype: Dtype, device: torch.device) -> torch.dtype:
    """`auto` takes bfloat16 only where the hardware runs it natively."""
    if dtype != "auto":
        return getattr(torch, dtype)
    return torch.bfloat16 if has_bfloat16(device) else torch.float32


def reuse_freed_memory() -> None:
    """Make glibc keep freed tensors' pages. Mapping them anew takes a quarter of a CPU replay."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4  # from malloc.h
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
        ctypes.CDLL(None).mallopt(mmap_max, 0)


@enforce_float32()
def describe(device: torch.device, dtype: torch.dtype) -> dict[str, str]:
    """Return the provenance of a computation that runs under `enforce_float32`."""
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "dtype": str(dtype).removeprefix("torch."),
        "tf32": "on" if is_tf32_enabled() else "off",
        "torch": torch.__version__,
    }


def keep_to_budget(device: torch.device, budget: float | None) -> None:
    """From now on, leave all but `budget` bytes of a GPU to other processes."""
    global _gpu_budget
    if device.type == "cuda" and budget is not None:
        least = torch.cuda.memory_allocated(device) + _LEAST_GPU_BYTES
        _gpu_budget = max(budget - _CONTEXT_BYTES, least)
        # Or torch would keep the blocks that it has freed, and starve the next job's loading.
        share = min(_gpu_budget / torch.cuda.mem_get_info(device)[1], 1.0)
        torch.cuda.set_per_process_memory_fraction(share, device)


def batch_bytes(device: torch.device) -> int:
    """The memory that one batch may take."""
    if device.type != "cuda":
        return _CPU_BATCH_BYTES
    usable = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    return int(0.7 * (min(usable, _gpu_budget) - torch.cuda.memory_allocated(device)))


def in_batches[Item, Result](
    items: Sequence[Item], size: int, work: Callable[[Sequence[Item]], Result]
) -> Iterator[Result]:
    """Run `work` on even batches of at most `size` items, halving them when memory runs out."""
    start, size = 0, max(size, 1)
    while left := len(items) - start:
        batches = -(-left // size)
        batch = items[start : start + -(-left // batches)]
        try:
            result = work(batch)
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            if len(batch) == 1:
                raise SpellscopeError(
                    "Out of memory on a batch of one. Use a larger device, or more `gpus`."
                ) from None
            size = len(batch) // 2
        else:
            start += len(batch)
            yield result
            continue
        gc.collect()  # only now: until here the traceback kept the failed batch alive
        torch.cuda.empty_cache()
