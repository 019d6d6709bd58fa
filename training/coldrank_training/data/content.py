"""What `init` makes of vectors and text: recognising them, and the crosses that it proposes for them."""

from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import product
from statistics import median

import numpy as np
from xxhash import xxh3_64_intdigest

from coldrank.features.values import MISSING, Array, is_missing
from coldrank.kinds.lists import DEFAULT_LENGTH
from coldrank.kinds.text import words_of
from coldrank.spec import Column, Data, Feature, History, Match, Section, Similarity
from coldrank_training.data.kinds import CATEGORY
from coldrank_training.data.reading import SheetReader
from coldrank_training.data.sheet import Sheet

TEXT, VECTOR = Column(kind="text"), Column(kind="vector")
_TEXTS, _LEAST_TEXTS = 2000, 50  # distinct values that are looked at
_LEAST_SHARED_WORDS = 10
_SIMILARITIES = 3
Features = Mapping[Section, Mapping[str, Feature]]


def is_prose(sheet: Sheet, name: str, guessed: Column) -> bool:
    """Whether the values are phrases that share their words, as titles do, and unlike codes, addresses and `Song 17`.

    `guessed` is what their spelling suggested. A title may have a comma or a bar without being a list.
    """
    if sheet.type_of(name) != "VARCHAR" or (guessed != CATEGORY and guessed.kind != "list"):
        return False
    texts = sheet.some_texts(name, _TEXTS)
    are_phrases = sum(" " in text or not text.isascii() for text in texts) >= 0.6 * len(texts)
    if len(texts) < _LEAST_TEXTS or not are_phrases or all(text.endswith(("]", "}")) for text in texts):
        return False
    is_split = guessed.kind == "list" and guessed.separator != " "
    if is_split and sum(guessed.separator in text for text in texts) >= 0.6 * len(texts):
        return False
    words = list(map(words_of, texts))
    uses = Counter(word for each in words for word in each if not any(map(str.isdigit, word)))
    shared = {word for word, count in uses.items() if 2 <= count <= len(texts) / 2}
    are_linked = sum(not shared.isdisjoint(each) for each in words) >= len(texts) / 2
    return 2 <= median(map(len, words)) <= DEFAULT_LENGTH and len(shared) >= _LEAST_SHARED_WORDS and are_linked


def fingerprints(sheet: Sheet, name: str, rows: Array) -> tuple[Array, int]:
    """A vector column at `rows`, as a key per row which equal vectors share, and the vectors' length.

    Raises `DataError` unless those rows can be read.
    """
    reader, keys, length = SheetReader(sheet, {name: VECTOR}), [], 0
    for batch in reader.batches():
        if len(some := rows[slice(*np.searchsorted(rows, [batch.start, batch.stop]))]):
            vectors = reader.read(batch if len(some) == len(batch) else some)[1][name]
            digests = [xxh3_64_intdigest(vector.data) >> 1 for vector in vectors]
            keys.append(np.where(is_missing(vectors), MISSING, digests))
            length = max(length, vectors.shape[1])
    return np.concatenate(keys)[:, None], length


def content_proposals(
    data: Data, features: Features, lengths: Mapping[str, int]
) -> Iterator[tuple[Section, str, Feature]]:
    """`features` is the draft so far, and `lengths` has each vector's. Those of one length may be one model's."""

    def having(wanted: Feature, *sections: Section) -> list[str]:
        return [name for section in sections for name, feature in features[section].items() if feature == wanted]

    pairs = product(having(VECTOR, "context", "user"), vectors := having(VECTOR, "item"))
    similar = [(asking, item) for asking, item in pairs if lengths[asking] == lengths[item]]
    if vectors and data.user_id and data.item_id and data.time:
        yield "user", f"recent_{data.item_id}", (history := History(history=data.item_id))
        similar += product(having(history, "user"), vectors)  # the draft has it now, unless its name was taken
    for asking, item in similar[:_SIMILARITIES]:
        yield "cross", f"{asking}_like_{item}", Similarity(similarity=(asking, item))
    for asking, item in list(product(having(TEXT, "context"), having(TEXT, "item")))[:1]:
        yield "cross", f"{asking}_matches_{item}", Match(match=(asking, item))
