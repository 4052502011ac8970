"""Few-shot spelling by greedy decoding."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import groupby

import pandas as pd
import torch
from torch import Tensor
from tqdm.auto import tqdm

from spellscope.models.devices import in_batches
from spellscope.models.model import Model
from spellscope.models.passes import Pass, Writer
from spellscope.text.alignment import Line, Prompt
from spellscope.text.items import Words, named

EXTRA_LETTERS = 3  # an answer is cut off once it runs this far past the right one

# Sets a pass's callbacks. It also gets the index of each row's line.
Edit = Callable[[Pass, Tensor], None]


@dataclass
class Attempt:
    """A line as the model writes it."""

    index: int
    line: Line
    tokens: list[int]
    output: str = ""
    forced: list[bool] = field(default_factory=list)  # by position, given the gold prefix


class Decoder:
    """Greedy decoding. It reads logits alone, so no generation config can add sampling."""

    def __init__(
        self, model: Model, prompt: Prompt, extra: int = EXTRA_LETTERS, edit: Edit | None = None
    ) -> None:
        self.model, self.prompt, self.extra, self.edit = model, prompt, extra, edit

    def decode(self, lines: Sequence[Line], draft: bool) -> list[Attempt]:
        """With `draft`, one pass over the gold answer settles each line up to its first fault."""
        model, runner = self.model, self.model.runner(self.prompt.prefix)

        def drafted(line: Line) -> int:
            # Only a right answer needs what follows its last letter, and can go on from there.
            return (line.end if runner.keeps_drafts else len(line.tokens)) - 1

        firsts = [drafted(line) if draft else line.start + 1 for line in lines]
        order = sorted(range(len(lines)), key=lambda n: (firsts[n], len(lines[n].tokens)))
        longest = max(len(line.tokens) for line in lines) + self.extra
        size = runner.writing_size(longest, max(firsts))

        def work(batch: Sequence[int]) -> list[Attempt]:
            attempts, writer = [Attempt(i, lines[i], []) for i in batch], runner.writer()
            ends = [firsts[index] for index in batch]
            for part in model.alike_in_length(ends):
                self._begin(writer, attempts[part], ends[part], draft)
            self._continue(writer, attempts)
            progress.update(len(batch))
            return attempts

        with tqdm(total=len(lines), desc="spelling", delay=2) as progress, torch.inference_mode():
            done = [attempt for batch in in_batches(order, size, work) for attempt in batch]
        return sorted(done, key=lambda attempt: attempt.index)

    def _begin(self, writer: Writer, attempts: list[Attempt], ends: list[int], draft: bool) -> None:
        lines = [attempt.line for attempt in attempts]
        step = writer.begin([line.tokens[:end] for line, end in zip(lines, ends, strict=True)])
        read = [(row, at) for row, line in enumerate(lines) for at in range(line.start, ends[row])]
        guesses = dict(zip(read, self._predict(step, attempts, read), strict=True))
        for row, (attempt, line) in enumerate(zip(attempts, lines, strict=True)):
            right = {
                at: guesses[row, at] == line.tokens[at + 1] for at in range(line.start, ends[row])
            }
            last = next((at for at in right if not right[at]), ends[row] - 1)
            attempt.tokens = [*line.tokens[: last + 1], guesses[row, last]]
            if draft:
                spans = (range(query, end - 1) for query, end in line.slots.values())
                attempt.forced = [all(right[at] for at in span) for span in spans]

    def _continue(self, writer: Writer, attempts: list[Attempt]) -> None:
        while rows := self._unfinished(attempts):
            attempts = [attempts[row] for row in rows]
            step, read = writer.advance(rows, [attempt.tokens for attempt in attempts])
            for (row, _), token in zip(read, self._predict(step, attempts, read), strict=True):
                attempts[row].tokens.append(token)

    def _predict(
        self, step: Pass, attempts: list[Attempt], read: list[tuple[int, int]]
    ) -> list[int]:
        if self.edit:
            self.edit(step, self.model.tensor([attempt.index for attempt in attempts]))
        return step.predictions(*self.model.tensor(read).T).tolist()

    def _unfinished(self, attempts: list[Attempt]) -> list[int]:
        """Read each attempt's output so far, and list those that go on."""
        form, stops, rows = self.prompt.form, self.prompt.stops, []
        written = [a.tokens[:-1] if a.tokens[-1] in stops else a.tokens for a in attempts]
        texts = self.prompt.answers([attempt.line for attempt in attempts], written)
        for row, (attempt, text) in enumerate(zip(attempts, texts, strict=True)):
            line, attempt.output = attempt.line, form.read(text)
            room = len(
                form.answer([*line.question.letters, *"?" * self.extra]) + form.terminator[1:]
            )
            ended = attempt.tokens[-1] in stops or form.end.search(text)
            # A character of several tokens reads as U+FFFD until it is whole.
            full = (
                len(text.rstrip("\ufffd")) > room or len(attempt.tokens) > line.start + 4 * room + 8
            )
            if not ended and not full:
                rows.append(row)
        return rows


def score(prompt: Prompt, attempts: Sequence[Attempt]) -> pd.DataFrame:
    """A row for each word. `free` and `forced` list whether each position was right."""
    form, rows = prompt.form, []
    for word, group in groupby(attempts, key=lambda attempt: attempt.line.word):
        outputs, correct, free, forced = [], True, [], []
        for attempt in group:
            whole, each = form.judge(attempt.output, attempt.line.question.letters)
            outputs.append(attempt.output)
            correct &= whole
            free += each
            forced += attempt.forced
        rows.append((word, " ".join(outputs), correct, free, forced))
    return named(pd.DataFrame(rows, columns=["word", "output", "correct", "free", "forced"]))


def spell(model: Model, prompt: Prompt, words: Words) -> pd.DataFrame:
    return score(prompt, Decoder(model, prompt).decode(prompt.lines(words), draft=True))
