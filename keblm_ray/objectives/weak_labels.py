"""Makes the labels that `objective: mentions` learns from, out of a vocabulary and a corpus.

The matcher tags each sentence. A student that copied those tags would learn that whatever the
vocabulary lacks is no mention. So the corpus is also asked which other words are used as mentions
are: "neuropathy" has the neighbours and the ending of "myopathy", whether or not it is a name.
"""

import math
import re
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain, groupby
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from keblm_ray.linking.calibration_fit import logistic_regression
from keblm_ray.linking.dictionary import NAMES_AT_ONCE, Dictionary
from keblm_ray.linking.long_forms import FUNCTION_WORDS
from keblm_ray.linking.matcher import Matcher
from keblm_ray.linking.normalization import is_acronym
from keblm_ray.linking.patterns import as_in_text, is_no_finding
from keblm_ray.linking.segmentation import WORD, find_sentences, unwrap
from keblm_ray.model.batch import Integers
from keblm_ray.sources.tables import string_schema
from keblm_ray.store import hashes

SENTENCES = string_schema("text", "tags")
"""A sentence has a space between any two words or marks, and one letter for each: B, I or O."""
MATCHED_FOR_ONE_WITHOUT = 3
"""A document gives one sentence without a match for so many with one, and at least one."""
LONGEST_SENTENCE, LONGEST_NAME, LONGEST_PHRASE = 100, 8, 4
"""These count words. A longer sentence is cut into several."""
FEWEST_USES, FEWEST_HEADS = 6, 30
"""A word needs so many uses to be judged by its neighbours, and the fit needs so many heads."""
CONTEXT_WORDS, FOLDS = 12_000, 3
SPREADS = {"neighbours": 3.5, "spelling": 0.7, "constant": 10.0}
"""The weights of each kind of feature have a normal prior with this standard deviation."""

_NOT_IN_A_PHRASE = FUNCTION_WORDS | {"after", "also", "before", "between", "both", "can", "may"}
_AFTER_THE_HEAD = re.compile(r"(?i)type\b|with\b|\d")


def tag_sentences(document: str, matcher: Matcher) -> Iterator[tuple[str, str]]:
    """Yields a document's sentences that have a match, and some that have none."""
    matches, tagged = matcher.find(document), []
    starts = [match.start for match in matches]
    for start, end in find_sentences(document):
        words = list(WORD.finditer(document, start, end))
        tags, word_starts = ["O"] * len(words), [word.start() for word in words]
        for match in matches[bisect_left(starts, start) : bisect_left(starts, end)]:
            first, stop = (bisect_left(word_starts, at) for at in (match.start, match.end))
            tags[first:stop] = ("B" + "I" * (stop - first))[: stop - first]
        for part in _parts(tags):
            text = " ".join(unwrap(word[0]).replace(" ", "") or "?" for word in words[part])
            tagged.append((text, "".join(tags[part])))
    with_match = [sentence for sentence in tagged if "B" in sentence[1]]
    without = [sentence for sentence in tagged if "B" not in sentence[1]]
    wanted = math.ceil((len(with_match) + 1) / MATCHED_FOR_ONE_WITHOUT)
    yield from with_match
    yield from (without[n * len(without) // wanted] for n in range(wanted) if without)


def _parts(tags: list[str]) -> Iterator[slice]:
    start = 0
    while start < len(tags):
        stop = start + LONGEST_SENTENCE
        while tags[stop : stop + 1] == ["I"]:
            stop += 1
        yield slice(start, stop)
        start = stop


def names_as_in_text(dictionary: Dictionary) -> pa.Table:
    """Returns the names that could stand in a sentence, spelt as `SENTENCES` are, by concept."""
    rows = set[tuple[int, str]]()
    for batch in dictionary.names.select(["concept", "name"]).to_batches(NAMES_AT_ONCE):
        for concept, name in zip(*batch.to_pydict().values(), strict=True):
            if words := _words_of_name(as_in_text(name)):
                rows.add((concept, " ".join(words)))
    columns = list(zip(*sorted(rows), strict=True)) or [(), ()]
    return pa.table(columns, schema=pa.schema({"concept": pa.int32(), "name": pa.string()}))


def _words_of_name(name: str) -> list[str]:
    """Reads "Anemia, Aplastic" as "aplastic anemia". A symbol or a long name gives no words."""
    head, *qualifiers = name.split(", ")
    if qualifiers and not _AFTER_THE_HEAD.match(qualifiers[0]):
        head, qualifiers = qualifiers[0], [head, *qualifiers[1:]]
    words = WORD.findall(unwrap(" ".join([head, *qualifiers])))
    is_symbol = len(words) == 1 and (not name.isalpha() or len(name) < 4 or is_acronym(name))
    if len(qualifiers) > 1 or len(words) > LONGEST_NAME or is_symbol or is_no_finding(name):
        return []
    has_case = not name.isupper()
    keeps = (len(word) == 1 or (has_case and not word.istitle()) for word in words)
    return [word if keep else word.lower() for word, keep in zip(words, keeps, strict=True)]


def word_roles(sentences: pa.Table, names: pa.Table) -> pa.Table:
    """Says of each word of the corpus, in lower case, what part of a mention it may be.

    `head` is the probability that it is one of the words that mentions end in, or 0 if it is too
    rare or short to tell. `is_modifier` says that names have it before their last word more often
    than the rest of the corpus has it.
    """
    split = pc.split_pattern(pc.utf8_lower(sentences["text"].cast(pa.large_string())), " ")
    encoded = pc.list_flatten(split).combine_chunks().dictionary_encode()
    words, ids = encoded.dictionary.to_pylist(), encoded.indices.to_numpy()
    tags = np.frombuffer("".join(sentences["tags"].to_pylist()).encode(), "S1")
    is_last = (tags != b"O") & (np.roll(tags, -1) != b"I")
    uses, free_uses = np.bincount(ids), np.bincount(ids, tags == b"O")

    in_names = _modifiers_of_names(names)
    share_in_names = (np.array([in_names[word] for word in words]) + 0.3) / (in_names.total() + 1)
    is_modifier = (share_in_names > free_uses / len(ids)) & list(map(may_be_modifier, words))

    head = np.zeros(len(words), np.float32)
    is_plain = [word.isalpha() and len(word) > 3 for word in words]
    judged = np.flatnonzero((uses >= FEWEST_USES) & is_plain)
    is_head = np.bincount(ids, is_last)[judged] > uses[judged] / 2
    if min(is_head.sum(), (~is_head).sum()) >= FEWEST_HEADS:
        head[judged] = _held_out_probabilities(ids, words, judged, is_head)
    return pa.table({"word": words, "head": head, "is_modifier": is_modifier})


def may_be_modifier(word: str) -> bool:
    return word.isalpha() and word not in _NOT_IN_A_PHRASE


def other_phrases(sentences: pa.Table, heads: set[str]) -> tuple[list[str], list[str]]:
    """Returns the corpus's distinct phrases that are no mention, and their distinct words."""
    phrases = set[str]()
    for text, tags in zip(*sentences.to_pydict().values(), strict=True):
        tagged = zip(text.split(" "), tags, strict=True)
        for is_phrase, run in groupby(tagged, key=_is_in_a_phrase):
            if is_phrase and (words := [word for word, _ in run])[-1].isalpha():
                phrases.add(" ".join(words[-LONGEST_PHRASE:]).lstrip("- "))

    def without_heads(texts: Iterable[str]) -> list[str]:
        return sorted(text for text in texts if text.rpartition(" ")[2].lower() not in heads)

    single = {word for phrase in phrases for word in phrase.split(" ") if word.isalpha()}
    return without_heads(phrases), without_heads(single)


def _is_in_a_phrase(tagged: tuple[str, str]) -> bool:
    word, tag = tagged
    return tag == "O" and (word == "-" or word.isalnum()) and word.lower() not in _NOT_IN_A_PHRASE


def _modifiers_of_names(names: pa.Table) -> Counter[str]:
    """Counts for each word the concepts that have it before the last word of a name."""
    counts, rows = Counter[str](), zip(*names.to_pydict().values(), strict=True)
    for _, group in groupby(rows, key=lambda row: row[0]):
        counts.update({word for _, name in group for word in name.lower().split(" ")[:-1]})
    return counts


def _held_out_probabilities(
    ids: Integers, words: list[str], judged: Integers, is_head: NDArray[np.bool_]
) -> NDArray[np.float64]:
    """Judges each word by a regression that never saw it, and so cannot know that it is no name."""
    from scipy import sparse  # Ray Data's tasks import this file, and need none of scipy.
    from scipy.special import expit

    spelt = [words[id] for id in judged]
    parts = _neighbours(ids, judged), _spelling(spelt), np.ones((len(judged), 1))
    rows = sparse.csr_array(sparse.hstack(list(map(sparse.coo_array, parts))))
    spreads = np.repeat(list(SPREADS.values()), [part.shape[1] for part in parts])
    folds, probabilities = hashes(pa.array(spelt)) % FOLDS, np.zeros(len(judged))
    for fold in range(FOLDS):
        counts = (folds != fold).astype(float)
        weights = logistic_regression(rows, is_head, counts, spreads)
        probabilities[folds == fold] = expit(rows @ weights)[folds == fold]
    return probabilities


def _neighbours(ids: Integers, judged: Integers) -> Any:
    """Returns for each word a unit vector of the common words that stand one or two places away."""
    from scipy import sparse

    uses, ones = np.bincount(ids), np.ones(len(ids), np.float32)
    common, shape = np.argsort(-uses, kind="stable")[:CONTEXT_WORDS], (len(uses), len(uses))
    pairs = (sparse.csr_array((ones, (ids, np.roll(ids, by))), shape) for by in (-2, -1, 1, 2))
    counts = sparse.csr_array(sparse.hstack([table[judged][:, common] for table in pairs]))
    spread = np.bincount(counts.indices, minlength=counts.shape[1])
    weighted = counts.sqrt() * np.sqrt(np.log((len(judged) + 1) / (spread + 1)))
    return weighted / np.sqrt((weighted * weighted).sum(1) + 1e-9)[:, None]


def _spelling(words: list[str]) -> Any:
    """Marks each word's endings of two to five letters, and its beginnings of four and five."""
    from scipy import sparse

    columns: dict[str, int] = defaultdict(lambda: len(columns))
    marks = [
        {*(f"-{word[-n:]}" for n in (2, 3, 4, 5)), *(f"{word[:n]}-" for n in (4, 5))}
        for word in words
    ]
    places = [columns[mark] for mark in chain(*map(sorted, marks))]
    rows = np.repeat(np.arange(len(words)), list(map(len, marks)))
    return sparse.csr_array((np.ones(len(places)), (rows, places)))
