"""The kinds of value that settings have, with their limits."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
)

from spellscope.steps import STAGES

DEFAULT_TOLERANCE = 0.04
MAX_WORD_LENGTH = 64
MAX_LETTERS = 32_768
MAX_ANSWERS = 256
MAX_SHOTS = 64
MAX_TEMPLATE = 4000

if TYPE_CHECKING:
    Stage = str
else:
    Stage = Literal[STAGES]
Dtype = Literal["auto", "float32", "bfloat16"]
Device = Literal["auto", "cpu", "cuda"]


def _no_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _path_as_text(value: Any) -> Any:
    return str(value) if isinstance(value, Path) else value


def _fit_for_path(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}", name):
        raise ValueError(
            f"{name!r} is unfit for a folder name: use up to 64 of A-Z, a-z, 0-9, '.', '_' and "
            "'-', starting with a letter or digit"
        )
    if name.lower() in {"figures", "tables", "report.html", "study.json"}:
        raise ValueError(f"{name!r} is taken by the report")
    return name


def distinct(what: str, values: Iterable[Any]) -> None:
    if repeated := [value for value, count in Counter(values).items() if count > 1]:
        raise ValueError(f"{what} {repeated[0]!r} is given twice")


def normalize(text: str) -> str:
    """Compose accents, so that a letter is one character however it was typed."""
    return unicodedata.normalize("NFC", text)


Natural = Annotated[int, Field(ge=0), BeforeValidator(_no_bool)]
Count = Annotated[int, Field(ge=1), BeforeValidator(_no_bool)]
Share = Annotated[float, Field(gt=0, le=1), BeforeValidator(_no_bool)]
Tolerance = Annotated[float, Field(ge=0, lt=1), BeforeValidator(_no_bool)]
Length = Annotated[Count, Field(le=MAX_WORD_LENGTH)]
Name = Annotated[str, AfterValidator(_fit_for_path)]
Text = Annotated[str, Field(min_length=1), AfterValidator(normalize)]
Word = Annotated[Text, Field(max_length=MAX_WORD_LENGTH)]
Adapter = Annotated[str, Field(min_length=1)] | Literal[False] | None  # false: none at all
PathText = Annotated[str, BeforeValidator(_path_as_text)]
Label = Annotated[Text, Field(max_length=80)]
Stages = Annotated[list[Stage], Field(min_length=1)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)
