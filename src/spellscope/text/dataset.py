"""The words of a study, in a seeded order from which every sample is taken."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import pandas as pd

from spellscope.config import MAX_WORD_LENGTH, DatasetSettings
from spellscope.errors import SpellscopeError
from spellscope.letters import lower_letters
from spellscope.store import fingerprint
from spellscope.text import questions
from spellscope.text.items import Asked, Words, items_in, named, word_of
from spellscope.text.placement import Placed
from spellscope.text.prompt import Format

_BEYOND_SAMPLE = "beyond dataset.max_words"
_WRONG_COUNT = {"single": "not a single token", "several": "a single token", "any": None}


class Dataset(NamedTuple):
    words: pd.DataFrame  # a row for each eligible word or question, the used ones first
    dropped: pd.DataFrame  # word, reason


def misspelt(word: str, settings: DatasetSettings) -> str | None:
    """Why a word is not eligible, whatever the tokenizer."""
    if not settings.letters.issuperset(word):
        capitals = set(settings.alphabet.letters).issuperset(lower_letters(word))
        return (
            "has capitals (dataset.capitals)" if capitals else "has characters outside the alphabet"
        )
    if len(word) < settings.min_length:
        return "shorter than dataset.min_length"
    return f"longer than {MAX_WORD_LENGTH} characters" if len(word) > MAX_WORD_LENGTH else None


def mistokenized(placed: Placed | None, settings: DatasetSettings) -> str | None:
    if placed is None:
        return "shares a token with the text beside it"
    single = len(placed.tokens) == 1
    return None if single == (settings.tokens == "single") else _WRONG_COUNT[settings.tokens]


def build_dataset(
    tokens: Mapping[str, Placed] | Mapping[str, int],
    settings: DatasetSettings,
    demonstrations: Collection[str],
    seed: int,
    listed: Sequence[str] | None = None,
    shared: Collection[str] | None = None,
    skipped: Sequence[tuple[str, str]] = (),
    form: Format | None = None,
) -> Dataset:
    """Choose words from `tokens`, all of them or those `listed`; use only `shared` ones.

    `skipped` are the lines of the word list that held no entry, to be reported with the dropped.
    If `form` asks questions, they are chosen so that every answer is as common.
    """
    placed = {
        word: own if isinstance(own, Placed) else Placed((), (own,), (0,) * len(word))
        for word, own in tokens.items()
    }
    if listed is None:
        listed = [word for word in tokens if len(word) >= settings.min_length]
    eligible, seen, dropped = [], set(), list(skipped)
    for word in listed:
        reason = misspelt(word, settings) or mistokenized(placed.get(word), settings)
        if reason := "duplicate" if word in seen else reason:
            dropped.append((word, reason))
        else:
            eligible.append(word)
        seen.add(word)

    # Ordering by a hash of the word gives every model and word list the same order.
    eligible.sort(key=lambda word: fingerprint([seed, word]))
    wanted = "a single token" if settings.tokens == "single" else "eligible"
    reasons = {
        w: f"not {wanted} of every model"
        for w in eligible
        if shared is not None and w not in shared
    }
    reasons |= dict.fromkeys(demonstrations, "shown as a demonstration")
    items = [word for word in eligible if word not in reasons]
    if form and not form.spells and items:
        items, left_out = _balanced_questions(form, items, seed)
        dropped += [(word, "left out to balance the answers") for word in left_out]
        dropped += [(word, reasons[word]) for word in eligible if word in reasons]
        eligible = items
    used = items[: settings.max_words]
    reasons |= dict.fromkeys(items[len(used) :], _BEYOND_SAMPLE)
    unused = [item for item in eligible if item in reasons]
    dropped += [(word_of(item), reasons[item]) for item in unused]

    table = pd.DataFrame(dropped, columns=["word", "reason"])
    if not used:
        counts = "; ".join(f"{n} {why}" for why, n in table.reason.value_counts().items())
        cause = counts or f"no token is a word of {settings.min_length} or more of these letters"
        raise SpellscopeError(f"The dataset is empty: {cause}.")
    return Dataset(_table([*used, *unused], len(used), placed), table)


def _balanced_questions(form: Format, words: list[str], seed: int) -> tuple[list[str], list[str]]:
    """The items, and a word for each question or word that is left out."""
    if form.task.form == "file":
        candidates = [[asked] for word in words for asked in form.file[word]]
    else:
        letters = lower_letters("".join(words))
        candidates = [questions.options(form.task.form, word, letters, seed) for word in words]
    chosen = questions.balanced(candidates)
    kept = set[Asked](chosen)
    return list(map(str, chosen)), [own[0].word for own in candidates if kept.isdisjoint(own)]


def _table(items: list[str], used: int, placed: Mapping[str, Placed]) -> pd.DataFrame:
    own = [placed[word_of(item)] for item in items]
    columns = {
        "token_id": [word.tokens[-1] for word in own],
        "word": items,
        "used": [index < used for index in range(len(items))],
        "tokens": [len(word.tokens) for word in own],
        "token_ids": [list(word.tokens) for word in own],
        "letter_tokens": [list(word.holders) for word in own],
    }
    return named(pd.DataFrame(columns))


def with_columns(
    dataset: pd.DataFrame, keys: Mapping[str, Sequence[str]], columns: Mapping[str, Sequence[str]]
) -> pd.DataFrame:
    """Add a file's other columns to the rows that match its `keys`: `word`, perhaps `question`.

    One that has a name of ours becomes `file_NAME`.
    """
    taken = {*dataset.columns, *Asked._fields}
    added = {
        f"file_{name}" if name in taken else name: pd.Series(cells, dtype="str").where(
            lambda s: s != ""
        )
        for name, cells in columns.items()
    }
    if not added:
        return dataset
    return dataset.merge(
        pd.DataFrame({**keys, **added}).drop_duplicates(list(keys)), "left", list(keys)
    )


def words_in(rows: pd.DataFrame) -> Words:
    several = zip(rows.token_id.tolist(), rows.get("token_ids", rows.token_id), strict=True)
    ids = [
        tuple(map(int, own)) if "tokens" in rows and len(own) > 1 else last for last, own in several
    ]
    return dict(zip(items_in(rows), ids, strict=True))


def sample(dataset: pd.DataFrame, size: int | None = None) -> Words:
    """The first `size` used items, with their words' tokens."""
    return words_in(dataset[dataset.used].iloc[:size])


def select_eligible_words(dataset: pd.DataFrame, dropped: pd.DataFrame) -> Words:
    """Return the items that would be used without `dataset.max_words`."""
    beyond_sample = dropped.word[dropped.reason == _BEYOND_SAMPLE]
    return words_in(dataset[dataset.used | dataset.word.isin(beyond_sample)])


def held_out(dataset: pd.DataFrame, taken: int | None, size: int | None) -> Words:
    """A sample that shares no word with the first `taken`. It is drawn from the other end."""
    used = dataset[dataset.used]
    return sample(used[~used.word.isin(used.word.iloc[:taken])].iloc[::-1], size)
