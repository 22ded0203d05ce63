"""Teaches where a vocabulary's concepts are mentioned, from a corpus that has no labels.

The matcher is the teacher (`weak_labels.py`). Three things keep the student from only copying it:

- Most matches are swapped, for another name or for a phrase that is none. So the student meets the
  whole vocabulary, and has to judge a phrase by its words as well as by its place.
- A word's label is a set of tags. Where a word may or may not belong to a mention, any tag will do.
- A word that the teacher calls O costs only so much, however sure the student is of the opposite.

This adapter stays out of the fusion, and reads a text by itself. Tagging bends the hidden states so
far that MiniLM finds only half as many synonyms through it, and training it on names too would cost
both jobs.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntFlag
from itertools import chain, islice
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from pydantic import PositiveFloat
from torch import Tensor, nn

from keblm_ray.config.training import Count, Int8, Length, Share
from keblm_ray.errors import InputError
from keblm_ray.linking.dictionary import Dictionary
from keblm_ray.linking.matcher import Matcher
from keblm_ray.linking.patterns import Patterns, is_no_finding
from keblm_ray.model.backbone import Backbone
from keblm_ray.model.batch import Batch, Forward, Integers, offsets_of
from keblm_ray.model.device import full_precision, to_device
from keblm_ray.model.tokenizer import Tokenizer, Window
from keblm_ray.objectives import weak_labels
from keblm_ray.objectives.base import Concepts, Examples, Objective, Partition
from keblm_ray.objectives.losses import Loss
from keblm_ray.sources.dictionaries import Names
from keblm_ray.sources.tables import Tables

SURE_HEAD, POSSIBLE_HEAD = 0.3, 0.06
"""A word that matches nothing is a mention above the first probability, and may be one above the
second. They are low, since the fit takes all that the vocabulary lacks for no mention."""
MOST_MODIFIERS = 4
DOUBTED_MODIFIERS = 0.5
"""Before this share of the matches, modifiers have no loss. The rest keep them from all joining."""
OTHER_PHRASES = 0.2
"""This share of the matches is swapped for a phrase that is no mention."""
HEADS_ALONE = 0.15
"""A name is cut down to its head this often, as from "diabetic neuropathy" to "neuropathy"."""
WHOLE_SENTENCES, MEAN_CONTEXT = 0.1, 5
"""The other sentences keep about so many words on each side of a mention, which halves a step."""
DOUBT = 0.5
"""This is the q of the loss."""
STEPS = 500
"""Three times as many gained nothing on dev, since the student then copies its teacher more."""
SENTENCES_FOR_ROLES, SENTENCES_FOR_PHRASES = 1_000_000, 150_000


class Tags(IntFlag):
    """Holds the tags that a word may have. The head has a row for each, in this order."""

    OUTSIDE = 1
    BEGIN = 2
    INSIDE = 4
    ANY = OUTSIDE | BEGIN | INSIDE


class Sentence(NamedTuple):
    words: list[str]
    tags: list[Tags]
    centres: list[int]
    """A mention, or what was swapped in for one, begins at each of these places."""


@dataclass(frozen=True)
class MentionLoss(Loss):
    """Trains a linear head on sets of tags.

    With p the probability of the tags that a word may have, its loss is −log p. Where the teacher
    says O it is (1 − p^q) / q instead, which is at most 1/q (Zhang and Sabuncu 2018).
    """

    def __call__(self, forward: Forward, head: nn.Module, batch: Batch) -> Tensor:
        logits = full_precision(head(forward(batch)))  # [words, 3]
        is_allowed = to_device(_allowed(batch.labels), logits.device, torch.bool)
        is_outside = to_device(batch.labels == Tags.OUTSIDE, logits.device, torch.bool)
        log_p = logits.where(is_allowed, -torch.inf).logsumexp(1) - logits.logsumexp(1)
        return torch.where(is_outside, (1 - (DOUBT * log_p).exp()) / DOUBT, -log_p).mean()

    def head(self, model: nn.Module, backbone: Backbone) -> nn.Module:
        return mention_head(backbone)

    def has_new_head(self, backbone: Backbone) -> bool:
        return True


def mention_head(backbone: Backbone) -> nn.Linear:
    return nn.Linear(backbone.shape.width, len(Tags))


def _allowed(labels: Integers) -> np.ndarray:
    return labels[:, None] & np.array(list(Tags)) > 0


class Mentions(Objective):
    """Tags a corpus by its vocabulary, and learns to find mentions that the vocabulary lacks."""

    table = "documents"
    stand_ins = ("descriptions",)
    metric = "mention_f1"
    tiny_lr = 2.4e-2
    loss_keys = frozenset({"swap"})
    starts_as_the_backbone = True
    finds_mentions = True

    objective: Literal["mentions"] = "mentions"
    """The model finds the mentions of a vocabulary. Some sources give its `names`, and some the
    `documents` of a corpus, which needs no labels."""
    epochs: PositiveFloat | None = None  # type: ignore[assignment]
    """The number of passes over the sentences. By default the stage has 500 steps instead."""
    batch_size: Count = 48
    """The number of sentences in a step."""
    max_length: Length = 128
    dropout: Share | None = 0
    int8: Int8 = "auto"
    swap: Share = 0.5
    """The share of matches that give their place to another name."""

    @property
    def accepts(self) -> tuple[str, ...]:
        return "documents", "names"

    @property
    def reads(self) -> tuple[str, ...]:
        return ("documents",)

    @property
    def loss(self) -> MentionLoss:
        return MentionLoss()

    def total_steps(self, examples: int, adapters: Sequence[int] = ()) -> int:
        return super().total_steps(examples) if self.steps or self.epochs else STEPS

    def index_names(self, names: Names) -> Tables:
        dictionary = Dictionary.of([names], strip_punctuation=True)
        tables = {key: getattr(dictionary, key) for key in ("concepts", "names", "refused")}
        return tables | Patterns.of(dictionary)._asdict()

    def examples(self, partition: Partition) -> Examples:
        index = partition.concepts.index
        matcher = Matcher(_dictionary(index), Patterns(index["stems"], index["patterns"]))
        texts = pa.concat_tables(table.select(["text"]) for table in partition.tables.values())
        among = sum(partition.sizes[table] for table in partition.tables)
        held = self.held_out.choose(texts["text"], among, at_least_one=partition.is_whole)

        def sentences(documents: pa.Table) -> pa.Table:
            texts = (text.as_py() for text in documents["text"])
            rows = [row for text in texts for row in weak_labels.tag_sentences(text, matcher)]
            columns = list(zip(*rows, strict=True)) or [(), ()]
            return pa.table(columns, schema=weak_labels.SENTENCES)

        return Examples(sentences(texts.filter(~held)), sentences(texts.filter(held)))

    def lookup(self, concepts: Concepts, train: Iterator[pa.Table], held_out: pa.Table) -> Tables:
        """Judges the corpus's words, and lists what a match may be swapped for."""
        sample = _first_rows(train, SENTENCES_FOR_ROLES)
        names = weak_labels.names_as_in_text(_dictionary(concepts.index))
        if not (len(names) and pc.any(pc.match_substring(sample["tags"], "B")).as_py()):
            raise InputError(
                "objective: mentions finds none of its sources' names in their documents, or the "
                "names are all acronyms. Give it a corpus that mentions the vocabulary."
            )
        roles = weak_labels.word_roles(sample, names)
        heads = set(roles.filter(pc.field("head") > POSSIBLE_HEAD)["word"].to_pylist())
        ends = {name.rpartition(" ")[2].lower() for name in names["name"].to_pylist()}
        phrases, words = weak_labels.other_phrases(sample[:SENTENCES_FOR_PHRASES], heads | ends)
        shares = [np.full(len(part), 1 / max(len(part), 1)) for part in (phrases, words)]
        return {
            "roles": roles,
            "swaps": _swaps(names, heads),
            "phrases": _weighted(phrases + words, np.concatenate(shares)),
        }

    def texts(self, examples: pa.Table, lookup: Tables) -> list[str]:
        return examples["text"].to_pylist()

    def encode(
        self, examples: pa.Table, lookup: Tables, tokenizer: Tokenizer, rng: np.random.Generator
    ) -> Batch:
        sentences = [_cropped(sentence, rng) for sentence in self._labelled(examples, lookup, rng)]
        return self._tag_batch(sentences, tokenizer)

    def encode_held_out(
        self, examples: pa.Table, lookup: Tables, tokenizer: Tokenizer
    ) -> list[Batch]:
        rng, sample = np.random.default_rng(0), examples[: self.held_out.limit]
        parts = (self._labelled(part, lookup, rng) for part in self.held_out_slices(sample, 1))
        return [self._tag_batch(sentences, tokenizer) for sentences in parts]

    def score(self, forward: Forward, head: nn.Module, batches: list[Batch]) -> float:
        """Returns the F1 of the words within mentions, among those whose label is not in doubt."""
        is_found = np.concatenate([head(forward(b)).argmax(1).cpu().numpy() > 0 for b in batches])
        labels = np.concatenate([batch.labels for batch in batches])
        is_within = labels & Tags.OUTSIDE == 0
        hits, false = (is_found & is_within).sum(), (is_found & (labels == Tags.OUTSIDE)).sum()
        return float(2 * hits / max(hits + false + is_within.sum(), 1))

    def _labelled(
        self, examples: pa.Table, lookup: Tables, rng: np.random.Generator
    ) -> list[Sentence]:
        """Returns the sentences with their matches swapped, and with the teacher's doubts."""
        texts, tags = examples["text"].to_pylist(), examples["tags"].to_pylist()
        count = sum(sentence.count("B") for sentence in tags)
        names, phrases = (iter(_draw(lookup[pool], count, rng)) for pool in ("swaps", "phrases"))

        def replacement(mention: list[str]) -> tuple[list[str], bool]:
            if rng.random() < OTHER_PHRASES and (phrase := next(phrases, None)):
                return phrase.split(" "), False
            return (next(names).split(" ") if rng.random() < self.swap else mention), True

        sentences = [Sentence([], [], []) for _ in texts]
        for (words, labels, centres), text, letters in zip(sentences, texts, tags, strict=True):
            for run, is_match in _runs(text.split(" "), letters):
                centres += [len(words)] * is_match
                run, is_mention = replacement(run) if is_match else (run, False)
                words += run
                first, rest = (Tags.BEGIN, Tags.INSIDE) if is_mention else (Tags.OUTSIDE,) * 2
                labels += [first, *[rest] * (len(run) - 1)]
        roles = _roles(lookup["roles"], {word.lower() for one in sentences for word in one.words})
        for sentence in sentences:
            _add_doubts(sentence, [roles[word.lower()] for word in sentence.words], rng)
        return sentences

    def _tag_batch(self, sentences: list[Sentence], tokenizer: Tokenizer) -> Batch:
        pieces = iter(tokenizer.word_pieces([word for one in sentences for word in one.words]))
        room, windows = tokenizer.free_tokens(self.max_length, parts=1), []
        for words, tags, _ in sentences:
            tokens = list(islice(pieces, len(words)))
            firsts = offsets_of(np.array(list(map(len, tokens))))[:-1]
            fits = firsts < room
            windows.append(Window(list(chain(*tokens))[:room], firsts[fits], np.array(tags)[fits]))
        return tokenizer.frame_windows(windows)


class Role(NamedTuple):
    head: float
    is_modifier: bool


def _roles(table: pa.Table, words: set[str]) -> dict[str, Role]:
    """Looks words up. One that the corpus lacks is rare, as the modifiers of names are."""
    rows = table.filter(pc.is_in(table["word"], pa.array(words, table["word"].type)))
    known = {word: Role(*role) for word, *role in zip(*rows.to_pydict().values(), strict=True)}
    return {word: known.get(word) or Role(0, weak_labels.may_be_modifier(word)) for word in words}


def _runs(words: list[str], tags: str) -> Iterator[tuple[list[str], bool]]:
    """Yields each match and each word between them, and says whether it is a match."""
    starts = [place for place, tag in enumerate(tags) if tag != "I"]
    for start, stop in zip(starts, [*starts[1:], len(tags)], strict=True):
        yield words[start:stop], tags[start] == "B"


def _add_doubts(sentence: Sentence, roles: list[Role], rng: np.random.Generator) -> None:
    """Marks the heads that match nothing, and leaves open whether modifiers belong to a mention."""
    words, tags, centres = sentence
    for place in reversed(range(len(words))):
        if tags[place] == Tags.OUTSIDE and roles[place].head > POSSIBLE_HEAD:
            is_alone = tags[place + 1 : place + 2] in ([], [Tags.OUTSIDE])
            is_sure = is_alone and roles[place].head > SURE_HEAD and not is_no_finding(words[place])
            tags[place] = Tags.BEGIN if is_sure else Tags.ANY
            centres += [place] if is_sure else []
        elif tags[place] != Tags.BEGIN or rng.random() >= DOUBTED_MODIFIERS:
            continue
        for before in range(place - 1, max(place - 1 - MOST_MODIFIERS, -1), -1):
            is_hyphen = words[before] == "-" and before > 0
            if tags[before] != Tags.OUTSIDE or not roles[before - is_hyphen].is_modifier:
                break
            tags[before] = Tags.ANY
            tags[place] |= Tags.INSIDE


def _cropped(sentence: Sentence, rng: np.random.Generator) -> Sentence:
    """Cuts a sentence around one of its mentions, at words that are surely outside all of them."""
    words, tags, centres = sentence
    if rng.random() < WHOLE_SENTENCES:
        return sentence
    centre = rng.choice(centres) if centres else rng.integers(len(words))
    before, after = rng.geometric(1 / (MEAN_CONTEXT + 1), 2) - 1
    start, stop = max(0, centre - before), centre + 1
    while start and tags[start] & Tags.INSIDE:
        start -= 1
    while stop < len(words) and (tags[stop] & Tags.INSIDE or (after := after - 1) >= 0):
        stop += 1
    return Sentence(words[start:stop], tags[start:stop], [])


def _dictionary(index: Tables) -> Dictionary:
    return Dictionary(index["concepts"], index["names"], index["refused"], strip_punctuation=True)


def _first_rows(tables: Iterator[pa.Table], count: int) -> pa.Table:
    """Returns a fair sample of the examples, since they are stored in a random order."""
    kept = [weak_labels.SENTENCES.empty_table()]
    while sum(map(len, kept)) < count and (table := next(tables, None)) is not None:
        kept.append(table)
    return pa.concat_tables(kept)[:count]


def _swaps(names: pa.Table, heads: set[str]) -> pa.Table:
    """Gives each concept about the same chance, and more to short names, which texts prefer."""
    texts, concepts = names["name"].to_pylist(), names["concept"].to_numpy()
    weights = np.array([2 if text.count(" ") < 3 else 1 for text in texts])
    weights = weights / np.bincount(concepts)[concepts]
    ends = [text.rpartition(" ")[2] for text in texts]
    alone = {head for head in heads if not is_no_finding(head)}
    cut = [row for row, end in enumerate(ends) if end in alone and end != texts[row]]
    return _weighted(texts + [ends[row] for row in cut], np.r_[weights, HEADS_ALONE * weights[cut]])


def _weighted(texts: list[str], weights: np.ndarray) -> pa.Table:
    return pa.table({"text": pa.array(texts, pa.string()), "up_to": np.cumsum(weights)})


def _draw(pool: pa.Table, count: int, rng: np.random.Generator) -> list[str]:
    if not len(pool):
        return []
    up_to = pool["up_to"].to_numpy()
    return pool["text"].take(np.searchsorted(up_to, rng.random(count) * up_to[-1])).to_pylist()
