"""One run to a folder, from whichever host. `flock` does not reach other hosts on GPFS or Lustre.

Each run keeps a record in the folder, and touches it while it lives.
"""

import atexit
import os
import socket
import threading
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from spellscope.errors import SpellscopeError
from spellscope.store import read_json, write_json
from spellscope.study import ownership, slurm
from spellscope.study.study import WORK

_BEAT_SECONDS, _SILENT_SECONDS = 10, 120


class Driver(NamedTuple):
    """The Snakemake process of a run."""

    host: str
    pid: int
    started: float
    slurm_job: str | None

    def alive(self, me: "Driver") -> bool | None:
        """None if this host cannot tell."""
        if self.host == me.host:
            with suppress(psutil.NoSuchProcess):
                process = psutil.Process(self.pid)
                same = abs(process.create_time() - self.started) < 5
                return same and process.status() != psutil.STATUS_ZOMBIE
            return False
        if self.slurm_job and (self.slurm_job == me.slurm_job or slurm.has_ended(self.slurm_job)):
            return False
        return None


def take_folder(slurm_job: str | None = None) -> list[Driver]:
    """Become the folder's only run. Returns earlier ones that are silent, but may yet be alive."""
    me = Driver(socket.gethostname(), os.getpid(), psutil.Process().create_time(), slurm_job)
    own, silent = (WORK / ".runs" / f"{uuid.uuid4().hex}.json").absolute(), []
    # Written before the others are read, so that of two runs at once no more than one goes on.
    write_json(own, me)
    atexit.register(own.unlink, missing_ok=True)
    for record in set(own.parent.glob("*.json")) - {own}:
        with suppress(FileNotFoundError):
            other, quiet = Driver(*read_json(record)), own.stat().st_mtime - record.stat().st_mtime
            if (alive := other.alive(me)) is False:
                record.unlink()
            elif alive or quiet < _SILENT_SECONDS:
                wait = f" If it was killed, try again in {_SILENT_SECONDS - quiet:.0f} s."
                own.unlink()
                raise SpellscopeError(
                    f"Another run is at work in this folder: process {other.pid} on {other.host}."
                    + ("" if alive else wait)
                )
            else:
                silent.append(other)
    threading.Thread(target=_beat, args=[own], daemon=True).start()
    if not silent:
        ownership.delete_partial_files(Path())
    return silent


def _beat(record: Path) -> None:
    while True:
        time.sleep(_BEAT_SECONDS)
        with suppress(OSError):
            os.utime(record)
