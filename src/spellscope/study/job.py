"""One job of the workflow, as its wildcards name it."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from spellscope.errors import SpellscopeError
from spellscope.steps import STEPS
from spellscope.study.study import Run, Study
from spellscope.study.tiles import Tile, numbers, span, tiles


@dataclass(frozen=True)
class Job:
    run: Run
    rule: str
    tile: Tile = Tile()

    @staticmethod
    def named(study: Study, wildcards: Mapping[str, str]) -> "Job":
        """The key says which rule it is."""
        names = wildcards.get("model", ""), wildcards.get("task", "")
        run = study.runs.get(names) or next(
            # A model's own jobs, and the report's, belong to the first run that they serve.
            (r for r in study.runs.values() if names in ((r.model.name, ""), ("", ""))),
            None,
        )
        rules = [rule for rule in run.rules if run.key(rule) == wildcards.get("key")] if run else []
        if run is None or not rules:
            raise SpellscopeError(
                "This job belongs to other settings, or spellscope was changed after the run "
                "began. Run the workflow again."
            )
        tile = Tile(*(numbers(wildcards.get(axis, "")) for axis in Tile._fields))
        return Job(run, rules[0], tile)

    def __str__(self) -> str:
        spans = [letter + span(some) for letter, some in zip("LN", self.tile, strict=True) if some]
        return " ".join([self.rule, *self.run.folder(self.rule).parts[1:-1], *spans])

    @property
    def gpus(self) -> int:
        return {"model": self.run.model.gpus, "gpu": 1}.get(STEPS[self.rule].runs_on, 0)

    @property
    def finished(self) -> bool:
        if self.rule == "extract_states":  # its file is temporary
            readers = [rule for rule in self.run.rules if self.rule in self.run.reads(rule)]
            jobs = [Job(self.run, r, self.tile) for r in readers if self.tile in tiles(self.run, r)]
            return bool(jobs) and all(job.finished for job in jobs)
        outputs = self.tile.files(self.run, self.rule)
        return bool(outputs) and all((self.run.study.root / path).exists() for path in outputs)

    def inputs(self, rule: str) -> list[Path]:
        """The files of `rule` that hold this job's cells."""
        own = self.tile.positions
        if rule == "extract_states":
            return self.tile.files(self.run, rule)
        extra = tuple(sorted(set(own) - set(self.run.config.positions)))
        return [
            path
            for tile in tiles(self.run, rule, extra)
            if not own or not tile.positions or set(own) & set(tile.positions)
            for path in tile.files(self.run, rule)
        ]
