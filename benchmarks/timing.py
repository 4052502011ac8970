"""Wall time and peak memory of one call."""

import ctypes
import gc
import re
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch


class Timed(NamedTuple):
    result: Any
    seconds: float
    peak_mb: float  # above what was in use before; on the GPU if there is one


def _kilobytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def timed(work, device, fresh=False):
    """`fresh` first returns freed memory to the system, which the CPU's peak needs to be right."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        before, start = torch.cuda.memory_allocated(), time.perf_counter()
        result = work()
        torch.cuda.synchronize()
        seconds = time.perf_counter() - start
        return Timed(result, seconds, (torch.cuda.max_memory_allocated() - before) / 1e6)
    if fresh:
        ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before, start = _kilobytes("VmRSS"), time.perf_counter()
    result = work()
    return Timed(result, time.perf_counter() - start, (_kilobytes("VmHWM") - before) / 1e3)
