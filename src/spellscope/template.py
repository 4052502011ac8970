"""The wording of one example. It is data: the named fields are filled, and nothing is evaluated."""

from string import Formatter
from typing import NamedTuple

# By kind of task: the field that holds what is asked, and the default wording.
DEFAULTS = {
    "spell": (None, "{word} :{answer},"),
    "reverse": (None, "{word} :{answer},"),
    "nth": ("n", "{word} {n} :{answer},"),
    "count": ("letter", "How many times is {letter} in {word}?{answer}."),
    "contains": ("letter", "Is there any {letter} in {word}?{answer}."),
    "length": (None, "How many letters are in {word}?{answer}."),
    "file": ("question", "{question} {word}?{answer};"),
}
KINDS_OF_QUESTION = ("count", "contains", "length", "file")


class Template(NamedTuple):
    """Literal texts. What is asked goes between any two of `before`, or of `cue`."""

    before: tuple[str, ...]  # up to the word
    cue: tuple[str, ...]  # from the word to the answer
    after: str

    @property
    def asks(self) -> bool:
        return len(self.before) + len(self.cue) > 2

    @classmethod
    def parse(cls, text: str, kind: str) -> "Template":
        asked = DEFAULTS[kind][0]
        known = ["word", "answer", *([asked, "question"] if asked else [])]
        parts, seen = [[""]], []
        try:
            pieces = list(Formatter().parse(text))
        except ValueError:
            raise ValueError("a brace is not closed. Write {{ or }} for a brace itself") from None
        for literal, field, form, conversion in pieces:
            parts[-1][-1] += literal
            if field is None:
                continue
            if field not in known or form or conversion:
                fields = ", ".join(f"{{{name}}}" for name in dict.fromkeys(known))
                whole = field + f"!{conversion}" * bool(conversion) + f":{form}" * bool(form)
                raise ValueError(f"it has the unknown field {{{whole}}}. This task has {fields}")
            seen.append(field)
            parts.append([""]) if field in known[:2] else parts[-1].append("")
        if seen.count("word") != 1 or seen.count("answer") != 1 or seen[-1] != "answer":
            raise ValueError("it needs {word} once, and {answer} once as its last field")
        template = cls(tuple(parts[0]), tuple(parts[1]), parts[2][0])
        if asked and kind != "file" and not template.asks:
            raise ValueError(f"it needs {{{asked}}}, or the model cannot know what is asked")
        return template
