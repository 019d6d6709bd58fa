"""Text, such as a title, which a model reads as the set of its words."""

import unicodedata
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import regex

from coldrank.errors import shown
from coldrank.kinds.base import Fitted, OddValues
from coldrank.kinds.columns import MISSING
from coldrank.kinds.keys import MAX_TEXT
from coldrank.kinds.lists import List

# Scripts that put no spaces between words (SA is Thai, Lao, Khmer and Burmese), and Korean, whose words take suffixes.
_UNSPACED = r"[[\p{scx=Han}\p{scx=Hiragana}\p{scx=Katakana}\p{Hangul}\p{Line_Break=SA}]&&\p{L}]"
_SPACED = rf"[[\p{{L}}\p{{N}}]--{_UNSPACED}]"
_PIECE = regex.compile(rf"((?:{_UNSPACED}\p{{M}}*+)++)|((?:{_SPACED}\p{{M}}*+)++|\p{{Emoji_Presentation}})", regex.V1)
_CHARACTER = regex.compile(r"\P{M}\p{M}*+")
_IDEOGRAPH = regex.compile(r"\p{Han}")
# Accents, the optional vowel points of Arabic and Hebrew, and what is invisible. Other marks are parts of letters.
_DROPPED = regex.compile(
    r"[\u0300-\u036f\u0640[\p{Mn}&&[\p{scx=Arabic}\p{scx=Hebrew}]][\p{Default_Ignorable_Code_Point}--\u200b]]", regex.V1
)
_SIGNS = regex.compile(r"[\p{So}--\p{Emoji_Presentation}--\p{Alphabetic}]", regex.V1)  # NFKD would spell ™ as TM
_PLAIN_LETTERS = str.maketrans({"ø": "o", "ł": "l", "đ": "d", "ħ": "h", "\u0131": "i", "æ": "ae", "œ": "oe"})


def words_of(text: str) -> list[str]:
    """The distinct words, in order, without case, accents and punctuation.

    Where a script does not mark the ends of its words, each pair of neighbouring characters counts as a word, and so
    does each Chinese character. Bundles hold these words' keys, so the rules are part of their format.
    """
    folded = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", _SIGNS.sub(" ", text[:MAX_TEXT])).casefold())
    plain = unicodedata.normalize("NFC", _DROPPED.sub("", folded)).translate(_PLAIN_LETTERS)
    words = []
    for run, word in _PIECE.findall(plain):
        characters = _CHARACTER.findall(run)
        words += [first + second for first, second in pairwise(characters)] or [run or word]
        words += _IDEOGRAPH.findall(run)
    return list(dict.fromkeys(words))


class Text(List):
    """It is a list of words, so whatever reads a list reads it too."""

    name = "text"
    option_names = ("max_length", "hash_buckets")
    raw_form = "text"
    odd_values = OddValues(empty="", unseen="Never seen: 未見", huge=" ".join(map(str, range(2000))), tiny="?")

    @property
    def is_list(self) -> bool:
        return True

    @classmethod
    def recognises(cls, values: pa.Array) -> bool:
        """Never: only how often values and their words recur tells text from a category, and `init` judges that."""
        return False

    def elements(self, value: Any) -> Sequence[str]:
        if value is None or (isinstance(value, float) and value != value):
            return ()
        if not isinstance(value, str | int | float | np.number):  # a title such as 1984 may come as a number
            raise ValueError(f"expected text, got {shown(value)}")
        return words_of(value if isinstance(value, str) else str(value).removesuffix(".0"))

    def to_json(self, cell: list[Any], spell: Callable[[int], Any]) -> Any:
        return " ".join(str(spell(key)) for key in cell if key != MISSING) or None

    def made_up(self, values: list[Any], fitted: Fitted, random: np.random.Generator) -> list[Any]:
        lists = super().made_up([value and value.split() for value in values], fitted, random)
        return [words and " ".join(words) for words in lists]
