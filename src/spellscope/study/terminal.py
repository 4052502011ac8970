"""A run's terminal: progress with the time left, notes, and each error's cause and log.

Snakemake's own account of the run still goes to `.snakemake/log/`, and `--verbose` shows it.
"""

import logging
import os
import re
import shutil
import signal
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from spellscope.errors import SpellscopeError
from spellscope.steps import STEPS
from spellscope.study.job import Job
from spellscope.study.resources import Hardware, forecast_seconds, size_of
from spellscope.study.study import RESULTS, WORK, Study

NOTE, ERROR = "Note: ", "Error: "  # how a job marks lines of its log for the terminal
# What Snakemake adds to a failed job's own error.
_ECHOES = re.compile(
    r"RuleException:\nCalledProcessError|Exiting because a job|At least one job did not"
    r"|WorkflowError:\nAt least one job did not|Trying to restart|Job failed, going on"
)
_WRITE_TEST_MEGABYTES = 4
_SECONDS_BETWEEN_LINES = 20  # where a line cannot be rewritten


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def _log_text(job: Any) -> str:
    with suppress(OSError, IndexError):
        return Path(job.log[0]).read_text(encoding="utf-8", errors="replace")
    return ""


def _find_write_error() -> str | None:
    """Return why a file cannot be written now, if so. A job on a full disk cannot log that."""
    for directory in filter(Path.is_dir, (WORK, Path("logs"), RESULTS)):
        try:
            with tempfile.TemporaryFile(dir=directory, buffering=0) as file:
                for _ in range(_WRITE_TEST_MEGABYTES):
                    file.write(os.urandom(2**20))
                os.fsync(file.fileno())
        except OSError as error:
            return f"Cannot write to {directory.resolve()}: {error.strerror}."
    return None


def explain_failure(log_text: str, executor_message: str | None) -> str:
    """Return the cause of a job's failure. A script logs every exception with the mark ERROR."""
    _, is_marked, cause = f"\n{log_text}".rpartition(f"\n{ERROR}")
    if is_marked:
        return cause.strip()
    if message := _find_write_error() or executor_message:
        return message.strip()
    if log_text:
        return "It was killed by a signal, as happens when memory runs out."
    return "It ended before it wrote its log. Its own output is above."


class Terminal(logging.Filter):
    def __init__(self, study: Study, dag: Any, on_cluster: bool) -> None:
        super().__init__()
        self._study, self._jobs = study, {dag.jobid(job): job for job in dag.needrun_jobs()}
        self._pending, self._forecasts = dict[int, Job](), dict[int, float]()
        for number, job in self._jobs.items():
            with suppress(SpellscopeError):  # publishing and the like, which take no time
                self._pending[number] = Job.named(study, job.wildcards_dict)
        gpu = study.config.device != "cpu" and (on_cluster or shutil.which("nvidia-smi"))
        self._hardware: Hardware = "gpu" if gpu else "cpu"
        self._done, self._said = set[int](), set[str]()
        self._began = self._last_line = self._last_done = time.monotonic()
        self._live, self._stopped = sys.stderr.isatty(), threading.Event()
        self._interrupted = False

    @property
    def measures(self) -> bool:
        """Whether any job to run goes beyond checking and downloading."""
        return any(STEPS[job.rule].runs_on != "login" for job in self._pending.values())

    @property
    def loads_torch(self) -> int:
        """How many of the jobs to run may do so."""
        return sum(STEPS[job.rule].runs_on != "cpu" for job in self._pending.values())

    def take_over(self, logger: logging.Logger) -> None:
        for handler in logger.handlers:
            if handler.name == "DefaultStreamHandler":
                handler.filters = [self]
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, self._interrupt)
        if self._live and any(job.gpus for job in self._pending.values()):
            threading.Thread(target=self._tick, daemon=True).start()

    def _interrupt(self, *_: object) -> None:
        self._interrupted = True
        raise KeyboardInterrupt

    def filter(self, record: logging.LogRecord) -> bool:
        event = str(getattr(record, "event", ""))
        if event == "job_finished":
            self._finished(vars(record)["job_id"])
        elif self._interrupted:  # Ctrl-C reaches the jobs too, and their errors only repeat it
            pass
        elif event == "job_error":
            self._failed(vars(record))
        elif record.levelno >= logging.WARNING and not _ECHOES.match(record.getMessage()):
            self.say(record.getMessage())
        return False

    def say(self, text: str) -> None:
        """Print it, unless it was said before."""
        if text not in self._said:
            self._said.add(text)
            print("\r\033[K" * self._live + text, file=sys.stderr, flush=True)

    def finish(self, succeeded: bool) -> None:
        self._stopped.set()
        took = duration(time.monotonic() - self._began)
        if self._interrupted:
            self.say(f"\nInterrupted after {took}. Run the same command to resume.")
        elif not succeeded:
            self.say(f"\nStopped after {took}. Mend the cause, then run the same command again.")
        elif any(job.rule.name == "publish_report" for job in self._jobs.values()):
            headlines = self._study.first.folder("draw_report") / "headlines.txt"
            with suppress(FileNotFoundError):
                self.say("\n" + headlines.read_text(encoding="utf-8"))
            self.say(f"\nFinished in {took}. The report is {(RESULTS / 'report.html').absolute()}")
        else:
            self.say(f"Finished in {took}.")

    def _finished(self, number: int) -> None:
        self._done.add(number)
        for note in re.findall(f"^{NOTE}(.*)", _log_text(self._jobs[number]), re.MULTILINE):
            self.say(note)
        if number in self._pending:
            self._last_done = now = time.monotonic()
            # Ever rarer, so that a long run's output stays short.
            pause = max(_SECONDS_BETWEEN_LINES, (now - self._began) / 10)
            first = not self._forecasts and self._pending[number].gpus
            if not self._live and (first or now - self._last_line > pause):
                self._last_line = now
                self.say(self.progress())

    def _failed(self, error: dict[str, Any]) -> None:
        number = error["jobid"]
        job = self._jobs[number]
        cause = explain_failure(_log_text(job), error["rule_msg"])
        logs = [Path(log).resolve() for log in [*job.log, *error["log"][len(job.log) :]] if log]
        where = "".join(f"\n  log: {log}" for log in logs if log.exists())
        self.say(f"{self._pending.get(number, job.rule.name)} failed: {cause}{where}")

    def _tick(self) -> None:
        while not self._stopped.wait(1):
            line = self.progress()[: shutil.get_terminal_size().columns - 1]
            print(f"\r\033[K{line}", end="", file=sys.stderr, flush=True)

    def progress(self) -> str:
        """The forecast of what is left, corrected by how the finished jobs compared with theirs."""
        for number in self._pending.keys() - self._forecasts.keys():
            with suppress(FileNotFoundError):  # until its task is checked
                job = self._pending[number]
                self._forecasts[number] = forecast_seconds(job, size_of(job.run), self._hardware)
        now, total = time.monotonic(), sum(self._forecasts.values())
        done = sum(self._forecasts.get(number, 0) for number in self._done.copy())
        line = f"{len(self._done)} of {len(self._jobs)} jobs in {duration(now - self._began)}"
        if not total or len(self._forecasts) < len(self._pending):
            return line
        # A twentieth of the forecast counts as seen, so that a few short jobs do not decide.
        pace = (self._last_done - self._began + total / 20) / (done + total / 20)
        left = max((total - done) * pace - (now - self._last_done), (total - done) * pace / 10)
        return f"{line}, about {duration(left)} left"
