"""The limits that a container or a SLURM allocation puts on this process."""

import math
import os
from collections.abc import Iterator
from pathlib import Path


def _list_groups(root: Path) -> Iterator[Path]:
    """Yield the directory of each of this process's cgroups, and of their ancestors."""
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controller, path = line.split(":", 2)
        for group in (Path(path), *Path(path).parents):
            yield root / "sys/fs/cgroup" / controller / group.relative_to("/")


def _read_fields(*paths: Path) -> list[str]:
    return [field for path in paths if path.exists() for field in path.read_text().split()]


def read_memory_limits(root: Path = Path("/")) -> Iterator[int]:
    """Yield each limit in bytes, under cgroups version 1 or 2."""
    for group in _list_groups(root):
        fields = _read_fields(group / "memory.limit_in_bytes", group / "memory.max")
        yield from (int(field) for field in fields if field.isdigit())


def count_usable_cores(root: Path = Path("/")) -> int:
    """Return the number of cores that this process may run on, or its CPU quota if that is less."""
    counts = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()]
    for group in _list_groups(root):
        names = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        match _read_fields(*(group / name for name in names)):
            case [quota, period] if quota.isdigit():
                counts.append(math.ceil(int(quota) / int(period)))
    return min(count or 1 for count in counts)
