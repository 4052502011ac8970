"""Word lists as people keep them: plain, with counts, as a table, JSON Lines or Hunspell."""

import csv
import json
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from spellscope.config import normalize
from spellscope.errors import SpellscopeError
from spellscope.letters import is_alphabetic

MAX_BYTES = 32 * 2**20
_DELIMITERS = ",;\t| "
_TITLE_ROWS = 20
_SAMPLE_ROWS = 1000
_END = "\0"  # a last row: an open quotation mark swallows it
_NUMBER = re.compile(r"[-+]?[.,]?\d[\d.,'\s]*([eE][-+]?\d+)?[%)]?")
_AFFIX_FLAGS = re.compile(r"[^\s/]+/\S*[A-Z\d]")
_STEM_END = re.compile(r"(?<=[^\\])/|\t| +\w\w:")  # flags, or fields such as po:noun


class WordList(NamedTuple):
    words: list[str]  # every entry in file order, repeats included
    skipped: list[tuple[str, str]]  # each other line that holds something, and why it is no entry
    columns: dict[str, list[str]] = {}  # the others, with a cell for each entry
    line_numbers: list[int] = []  # of each entry, if the file is a table
    heading_line: int = 1


def read_word_list(path: Path, key: str = "dataset.words_file") -> WordList:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"it is larger than the limit of {MAX_BYTES // 2**20} MiB")
        text = path.read_text(encoding="utf-8-sig")
        if _END in text:
            raise UnicodeError
        found = _read(normalize(text).split("\n"), path.suffix)
        if not found.words:
            raise ValueError("it holds no words")
    except UnicodeError:
        raise SpellscopeError(f"{key}: save {path} as UTF-8 text") from None
    except (OSError, ValueError, csv.Error) as error:
        raise SpellscopeError(f"{key}: cannot use {path}: {error}") from None
    return found


def _read(lines: list[str], suffix: str) -> WordList:
    filled = [line for line in lines if line.strip()]
    if not filled:
        return WordList([], [])
    if suffix in (".jsonl", ".ndjson") or re.match(r'\s*\{\s*"', filled[0]):
        return _read_json_lines(lines)
    sample = filled[:_SAMPLE_ROWS]
    delimiter = max(_DELIMITERS, key=lambda delimiter: _fit(sample, delimiter))
    rows = [_split(line, delimiter) for line in sample]
    if (heading := _heading(rows, delimiter)) is not None:
        names = ["word" if cell.casefold() == "word" else cell for cell in rows[heading]]
        if names.count("word") > 1:
            raise ValueError("it has two columns named 'word'")
        skipped = [(line.strip(), "a title above the heading") for line in sample[:heading]]
        if _width(names) == 1 and suffix not in (".csv", ".tsv"):  # it might be meant as a word
            skipped.append((sample[heading].strip(), "the heading"))
        if _width(names) == 1 and not _in_columns(rows[heading + 1 :]):
            found = _plain(filled[heading + 1 :], delimiter)
        else:
            found = _table(lines, lines.index(sample[heading]), names, delimiter)
        return found._replace(skipped=skipped + found.skipped)
    if suffix == ".dic" or _is_hunspell(sample):
        return _hunspell(filled)
    return _counted(lines, delimiter) if _in_columns(rows) else _plain(filled, delimiter)


def _read_json_lines(lines: Sequence[str]) -> WordList:
    """Read one object a line. Its keys are the columns, and a missing key is an empty cell."""
    records = {}
    for line_number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line, parse_int=str, parse_float=str)
        except ValueError:
            record = None
        if not isinstance(record, dict):
            raise ValueError(f"line {line_number} is not a JSON object, as JSON Lines needs")
        cells = {"word" if k.casefold() == "word" else k: _to_cell(v) for k, v in record.items()}
        if not cells.get("word"):
            raise ValueError(f"line {line_number} has no value for the key 'word'")
        records[line_number] = cells
    names = dict.fromkeys(name for cells in records.values() for name in cells)
    columns = {name: [cells.get(name, "") for cells in records.values()] for name in names}
    return WordList(columns.pop("word"), [], columns, list(records))


def _to_cell(value: object) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return "" if value is None else normalize(text).strip()


def _split(line: str, delimiter: str) -> list[str]:
    """The cells of one line. A quotation mark that is not closed on it is just a character."""
    if delimiter == " ":
        line = " ".join(line.split())
    quoted = '"' in line and line.count('"') % 2 == 0
    cells = (
        next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        if quoted
        else line.split(delimiter)
    )
    return [cell.strip() for cell in cells]


def _width(row: Sequence[str]) -> int:
    return sum(map(bool, row))


def _in_columns(rows: Sequence[Sequence[str]]) -> bool:
    widths = [width for width in map(_width, rows) if width]
    return 2 * sum(width > 1 for width in widths) > len(widths)


def _texts(row: Sequence[str]) -> list[int]:
    """The columns that hold something other than a number."""
    return [index for index, cell in enumerate(row) if cell and not _NUMBER.fullmatch(cell)]


def _fit(lines: Sequence[str], delimiter: str) -> tuple[bool, int, int]:
    """How well a delimiter splits: by a heading, by the words it frees, by the rows it cuts."""
    rows = [_split(line, delimiter) for line in lines]
    if delimiter == " " and not _in_columns(rows):
        return False, -1, 0  # a few phrases in a plain list
    heading = _heading(rows, delimiter)
    return (
        heading is not None,
        sum(any(is_alphabetic(cell) for cell in row) for row in rows)
        if delimiter != " "
        else sum([is_alphabetic(row[index]) for index in _texts(row)] == [True] for row in rows),
        sum(len(row) > 1 for row in rows),
    )


def _heading(rows: Sequence[Sequence[str]], delimiter: str) -> int | None:
    """The row with the heading `word`, which may stand under title rows."""
    among_words = False
    for row in [row for row in rows if any(row)][:_TITLE_ROWS]:
        if "word" in (cell.casefold() for cell in row):
            # In a plain list a later "word" is just a word, and so is "word 900" among counts.
            alone = _width(row) == 1 or len(_texts(row)) == 1
            counted = _width(row) > 1 and alone
            if not counted and not (among_words and (alone or delimiter == " ")):
                return rows.index(row)
        among_words |= is_alphabetic(row[0]) and (delimiter != " " or len(_texts(row)) == 1)
    return None


def _plain(lines: Sequence[str], delimiter: str) -> WordList:
    entries = (delimiter.join(filter(None, _split(line, delimiter))) for line in lines)
    return WordList([entry for entry in entries if entry], [])


def _table(lines: list[str], start: int, names: list[str], delimiter: str) -> WordList:
    """The column `word` of the rows under line `start`. A quoted cell may span lines."""
    others = {name: index for index, name in enumerate(names) if name not in ("", "word")}
    if len(others) < _width(names) - 1:
        raise ValueError("two of its columns have the same name")
    column = names.index("word")
    found = WordList([], [], {name: [] for name in others}, [], start + 1)
    body = lines[start + 1 :]
    if delimiter == " ":
        rows = {number: _split(line, delimiter) for number, line in enumerate(body, start + 2)}
    else:
        rows = _records(body, start + 2, names, delimiter)
    rows = {number: row for number, row in rows.items() if any(row)}
    narrowest = min(map(len, rows.values()), default=0)
    for line_number, row in rows.items():
        text = delimiter.join(row)
        if delimiter == " " and len(_texts(row)) > 1 and len(row) > len(names):
            found.skipped.append((text, "has more columns than the heading"))
            continue
        # Cells beyond the headings are harmless only if every row has them, and they shift nothing.
        is_padding = len(row) == narrowest and (_width(names) == 1 or not any(row[len(names) :]))
        if len(row) > len(names) and not is_padding:
            raise _create_width_error(line_number, len(row), len(names), delimiter)
        if column < len(row) and row[column]:
            found.words.append(row[column])
            found.line_numbers.append(line_number)
            for name, index in others.items():
                found.columns[name].append(row[index] if index < len(row) else "")
        else:
            found.skipped.append((text, "has nothing in the column 'word'"))
    return found


def _create_width_error(line_number: int, actual: int, expected: int, delimiter: str) -> ValueError:
    return ValueError(
        f"line {line_number} has {actual} cells where {expected} are expected. Put a cell that "
        f"contains {delimiter!r} in quotation marks."
    )


def _records(
    lines: list[str], first: int, names: list[str], delimiter: str
) -> dict[int, list[str]]:
    """Return the rows by the number of their first line."""
    ended = (f"{line}\n" for line in [*lines, _END])
    reader = csv.reader(ended, delimiter=delimiter, skipinitialspace=True)
    rows, number = {}, first
    for row in reader:
        if row == [_END]:
            break
        if any(
            _swallows(cell, index == names.index("word"), len(names), delimiter)
            for index, cell in enumerate(row)
        ):
            raise ValueError(
                f"a quotation mark on line {number} is not closed there, and would swallow the "
                "rows after it. Close it or delete it."
            )
        rows[number] = [cell.strip() for cell in row]
        number = first + reader.line_num
    return rows


def _swallows(cell: str, is_word: bool, columns: int, delimiter: str) -> bool:
    """Whether the further lines of a quoted cell are rows, rather than those of a note."""
    further = [line for line in cell.strip().split("\n")[1:] if line]
    like_rows = all(line.count(delimiter) >= columns - 1 for line in further[:-1] or further)
    return _END in cell or (bool(further) and (is_word or like_rows))


def _counted(lines: Sequence[str], delimiter: str) -> WordList:
    """Columns with no heading are clear only if one holds text and the others numbers."""
    rows = [_split(line, delimiter) for line in lines]
    texts = [_texts(row) for row in rows]
    shapes = Counter(tuple(columns) for columns in texts if columns)
    usual, count = max(shapes.items(), key=lambda shape: shape[1], default=((), 0))
    # A first row of text over columns of numbers is a heading, with other names than ours.
    first_row = next(filter(any, rows))
    named = len(_texts(first_row)) == _width(first_row) > 1 and delimiter != " "
    if len(usual) != 1 or 2 * count <= shapes.total() or named:
        raise ValueError(
            "it has several columns, and none is named 'word'. Give the column of words that "
            "heading, or put one word on each line."
        )
    found = WordList([], [], {"number": []})
    entries = [row for row, columns in zip(rows, texts, strict=True) if len(columns) == 1]
    widths = Counter(_width(row) for row in entries if _width(row) > 1)
    for line_number, (line, row, columns) in enumerate(zip(lines, rows, texts, strict=True), 1):
        if len(columns) == 1 and _width(row) > 1:
            # A thousands separator that is also the delimiter would leave a part of the number.
            if _width(row) > min(widths) and delimiter in ", ":
                raise _create_width_error(line_number, _width(row), min(widths), delimiter)
            found.words.append(row[columns[0]])
            found.columns["number"].append([c for c in row if _NUMBER.fullmatch(c)][-1])
        elif any(row):
            found.skipped.append((line.strip(), "is not one word beside numbers"))
    return found


def _is_hunspell(lines: Sequence[str]) -> bool:
    """A count and then entries with flags, or many such entries. "and/or" alone is not one."""
    if lines[0].strip().isdecimal():
        return any("/" in line for line in lines) or not any(" " in s.strip() for s in lines)
    return 4 * sum(bool(_AFFIX_FLAGS.match(line.strip())) for line in lines) > len(lines)


def _hunspell(lines: Sequence[str]) -> WordList:
    found = WordList([], [])
    for index, line in enumerate(lines):
        if index == 0 and line.strip().isdecimal():
            found.skipped.append((line.strip(), "the dictionary's count of entries"))
        elif line.startswith(("#", "\t", "/")):
            found.skipped.append((line.strip(), "a comment"))
        else:
            stem = _STEM_END.split(line.strip(), maxsplit=1)[0]
            found.words.append(stem.strip().replace("\\/", "/"))
    return found
