"""What every script of the workflow begins with: its settings, its log, and saving its tables."""

from spellscope.study import warm

warm.hand_over()  # before any import that a forked job's stand-in has no use for

import gc
import json
import os
import resource
import sys
import time
import traceback
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel

from spellscope.analysis.shape import Shape
from spellscope.config import Device
from spellscope.errors import SpellscopeError
from spellscope.steps import STEPS
from spellscope.store import read_json, read_table, write_json, write_table, write_text
from spellscope.study.job import Job
from spellscope.study.launch import SHARED_GPU, SUBMITTED, frozen_study
from spellscope.study.study import Study
from spellscope.study.survey import file_identities, identities
from spellscope.study.terminal import ERROR, NOTE
from spellscope.text.items import Words

if TYPE_CHECKING:
    import pandas as pd

# Scripts import this first. Collecting garbage while torch loads would add a fifth to their start.
gc.set_threshold(100_000)

_LOADING_THREADS = 4  # in transformers


def only[Settings: BaseModel](settings: Settings, names: Collection[str]) -> Settings:
    """A copy on which any key but these, such as `neurons.steps`, is an AttributeError."""
    view = settings.model_copy()
    for name in set(vars(view)) - set(names):
        if inner := [n.partition(".")[2] for n in names if n.startswith(f"{name}.")]:
            vars(view)[name] = only(vars(view)[name], inner)
        else:
            del vars(view)[name]
    return view


class Script:
    """A job at work.

    >>> with running(snakemake) as job:
    ...     job.save(spelling=spell(*load(job), job.words(job.config.spelling.words)))
    """

    def __init__(self, snakemake: Any) -> None:
        self.study = frozen_study(Path(snakemake.log[0]))
        self.job = Job.named(self.study, dict(snakemake.wildcards.items()))
        self.run, (self.layers, self.positions) = self.job.run, self.job.tile
        self.input, self.output = snakemake.input, snakemake.output
        self.loading_seconds = 0.0
        cores, gpu_memory = json.loads(os.getenv(SHARED_GPU, "[0, 0]"))
        shares = gpu_memory and snakemake.threads < cores
        self.gpu_budget: float | None = gpu_memory * snakemake.threads / cores if shares else None
        self.notes: dict[str, Any] = {}  # stored with each table
        # A setting that the key does not cover cannot be read, so it cannot make a file stale.
        steps = [STEPS[rule] for rule in self.run.lineage(self.job.rule)]
        covered = [name for step in steps for name in step.settings.split()]
        self.config = only(self.run.config, [*covered, "dataset", "jobs"])
        # A submitted job was given a GPU, so not finding it is no reason to use the CPU.
        device = self.study.config.device
        self.device: Device = "cuda" if device == "auto" and os.getenv(SUBMITTED) else device

    def require_same_files(self) -> None:
        """Refuse to work on, or to save from, local files other than those in the key."""
        facts, rule = self.run.facts, self.job.rule
        if STEPS[rule].runs_on not in ("login", "model"):
            return
        if facts.unreachable:
            raise SpellscopeError(facts.unreachable)
        if identities(facts.places) != facts.signatures:
            raise SpellscopeError(
                f"The files of {self.run.model.name} changed during the run. Run again to measure "
                "the new ones."
            )
        reads_files = rule == "build_dataset" or self.run.task.questions_file
        if reads_files and file_identities(self.study.config) != self.study.files:
            raise SpellscopeError("A file of words or questions changed during the run. Run again.")

    @cached_property
    def dataset(self) -> "pd.DataFrame":
        return read_table(Path(self.input.dataset))

    @cached_property
    def shape(self) -> Shape:
        return Shape.model_validate(self.read("check")["shape"])

    def read(self, name: str) -> Any:
        """The JSON input of this name."""
        return read_json(Path(self.input[name]))

    def words(self, size: int | None = None) -> Words:
        from spellscope.text.dataset import sample

        return sample(self.dataset, size)

    def note(self, text: str) -> None:
        """Say it in the terminal as well as in the log."""
        print(NOTE + text)

    def save(self, **contents: Any) -> None:
        """Write each table, or JSON value, to the output of its name."""
        self.require_same_files()
        for name, content in contents.items():
            if (path := Path(self.output[name])).suffix == ".json":
                write_json(path, content)
            else:
                write_table(path, content, **self.notes | {"key": self.run.key(self.job.rule)})


def _start_log(log: Path) -> None:
    # Snakemake deletes a job's log before each attempt. It is a link, so every attempt's stays.
    attempt = log.with_suffix(f".{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}.log")
    with attempt.open("a") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    log.unlink(missing_ok=True)
    log.symlink_to(attempt.name)
    sys.stdout.reconfigure(encoding="utf-8", line_buffering=True)  # type: ignore[union-attr]


@contextmanager
def running(snakemake: Any) -> Iterator[Script]:
    """Run the block as a job, and end the process."""
    started, status = time.monotonic(), 1
    _start_log(Path(snakemake.log[0]))
    # Snakemake limits the numerical libraries, but not the tokenizer or the loading of weights.
    os.environ["RAYON_NUM_THREADS"] = str(snakemake.threads)
    if snakemake.threads < _LOADING_THREADS:
        os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"
    try:
        script = Script(snakemake)
        print(script.job, json.dumps(script.run.depends_on(script.job.rule), ensure_ascii=False))
        script.require_same_files()
        yield script
        took = time.monotonic() - started
        print(f"finished in {took:.2f} s, with {script.loading_seconds:.2f} s of loading")
        if sys.platform == "linux":  # Snakemake's benchmark sees only a forked job's stand-in
            print(f"peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10} MiB")
        status = 0
    except SpellscopeError as error:
        print(f"\n{ERROR}{error}")
    except KeyboardInterrupt:
        print(f"\n{ERROR}It was interrupted.")
    except Exception as error:
        traceback.print_exc()
        print(f"{ERROR}{type(error).__name__}: {error}")
    # Everything is on disk, and tearing down torch's modules would take most of a second.
    sys.stderr.flush()
    os._exit(status)


def show(describe: Callable[[Study], Iterable[str]], log: str) -> None:
    """For a rule that writes nothing: print the lines, and keep them and any error in its log."""
    lines, failure = [], []
    try:
        for line in describe(frozen_study(Path(log))):
            lines.append(line)
    except (SpellscopeError, OSError) as error:
        failure = [f"{ERROR}{error}"]
    print(*lines, "", sep="\n")
    write_text(Path(log), "\n".join([*lines, *failure, ""]))
    sys.exit(bool(failure))
