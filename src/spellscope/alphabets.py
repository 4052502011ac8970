"""The alphabets that a config can ask for by name."""

from string import ascii_lowercase, ascii_uppercase
from typing import Any

_RUSSIAN = "абвгдеёжзийклмнопрстуфхцчшщъыьэюя"
_HIRAGANA = "".join(map(chr, range(ord("ぁ"), ord("ゖ") + 1)))
_KATAKANA = "".join(map(chr, range(ord("ァ"), ord("ヺ") + 1)))

ALPHABETS: dict[str, dict[str, Any]] = {
    "english": {
        "letters": ascii_lowercase,
        "demonstrations": ["hello", "world", "orange"],
        "spare": "apple river banana music table pepper night doctor cheese jungle".split(),
    },
    "german": {
        "letters": ascii_lowercase + "äöüß" + ascii_uppercase + "ÄÖÜ",
        "demonstrations": ["hallo", "Straße", "können"],
        "spare": "Garten schön Wasser müssen Fenster heute größer Blume Mädchen".split(),
    },
    "russian": {
        "letters": _RUSSIAN + _RUSSIAN.upper(),
        "demonstrations": ["привет", "город", "работа"],
        "spare": "школа время книга дорога человек музыка слово погода вопрос".split(),
    },
    "kana": {
        "letters": _HIRAGANA + _KATAKANA + "ー",
        "demonstrations": ["さくら", "テレビ", "ひこうき"],
        "spare": "ともだち カメラ たまご ピアノ くるま でんわ バナナ あさひ みどり".split(),
        "word_head": False,
    },
}
