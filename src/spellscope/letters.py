"""Operations on letters that `str` methods get wrong for some scripts."""

import unicodedata


def is_alphabetic(text: str) -> bool:
    """Return whether `text` is letters and their combining marks, which `isalpha` rejects."""
    return text.isalpha() or (bool(text) and all(unicodedata.category(c)[0] in "LM" for c in text))


def lower_letters(text: str) -> str:
    """Return `text` in lower case with its length unchanged, whatever each letter's context."""
    return "".join(c.lower() if len(c.lower()) == 1 else c for c in text)


def upper_letters(text: str) -> str:
    """Return `text` in upper case with its length unchanged, so that ß stays ß."""
    return "".join(c.upper() if len(c.upper()) == 1 else c for c in text)


def count_letter(word: str, letter: str) -> int:
    """Count `letter` in `word` in any case. Σ, σ and ς are one letter, and ß is not ss."""
    return sum(character.casefold() == letter.casefold() for character in word)
