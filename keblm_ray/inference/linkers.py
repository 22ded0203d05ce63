"""Opens a model's linkers, and keeps each open while its dictionary's files stay the same."""

import logging
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import chain
from typing import Any, TypeVar

import torch

from keblm_ray.errors import InputError
from keblm_ray.linking.calibration import Calibration
from keblm_ray.linking.candidate import Candidate, Link
from keblm_ray.linking.dictionary import Dictionary
from keblm_ray.linking.linker import (
    NGRAM_WEIGHT,
    VERSION,
    Linker,
    LinkerSettings,
    MentionPart,
    Splitting,
    candidates_of,
)
from keblm_ray.linking.matcher import Matcher
from keblm_ray.linking.storage import (
    SavedLinker,
    cached_calibration,
    cached_dictionary,
    cached_linker,
    cached_matcher,
)
from keblm_ray.model.backbone import Pooling
from keblm_ray.model.encoder import Encoder
from keblm_ray.model.loader import SavedModel
from keblm_ray.sources.base import Source
from keblm_ray.sources.given_tables import AnyTable, dictionary_source

log = logging.getLogger(__name__)

T = TypeVar("T")
OneDictionary = str | os.PathLike[str] | Mapping[str, Any] | AnyTable
Dictionaries = OneDictionary | Sequence[OneDictionary] | None
"""A caller gives a path, a table, a source's keys, several of those, or None for the saved one."""
MAX_OPEN = 4


@dataclass
class OpenLinker:
    """Links with one model and one dictionary, and decides by their calibration."""

    linker: Linker
    weights: str
    """Identifies the model's weights."""
    splitting: Splitting
    """With the task's dictionary, this is the task's. Otherwise each candidate is one concept."""
    splitting_in_documents: Splitting
    dev_calibration: Calibration | None
    checked_precisions: set[float] = field(default_factory=set)

    @cached_property
    def calibration(self) -> Calibration:
        calibration = self.dev_calibration
        if calibration and calibration.version != VERSION:
            log.warning(
                "This model's calibration is from an earlier keblm-ray, so the dictionary's names "
                "stand in for it. To accept more, run its finetune again, which trains nothing."
            )
            calibration = None
        calibration = calibration or cached_calibration(self.linker, self.weights)
        log.info(calibration.describe())
        return calibration

    def warn_if_unreachable(self, accept_at: float) -> None:
        if accept_at not in self.checked_precisions and not self.calibration.can_accept(accept_at):
            log.warning(
                f"The calibration cannot show a precision of {accept_at:.1%}, so nothing is "
                "accepted. Ask for less, or fine-tune with more dev mentions."
            )
        self.checked_precisions.add(accept_at)

    def link(self, mentions: list[str], top: int) -> list[list[Candidate]]:
        found = self.linker.link(mentions, top, self.splitting)
        return [candidates_of(parts, top) for parts in found]

    def decide(
        self, mentions: list[str], top: int, accept_at: float, in_documents: bool = False
    ) -> list[Link]:
        splitting = self.splitting_in_documents if in_documents else self.splitting
        return self.judge(self.linker.link(mentions, top, splitting), top, accept_at)

    def judge(self, found: Iterable[list[MentionPart]], top: int, accept_at: float) -> list[Link]:
        threshold = self.calibration.threshold(accept_at)
        return [
            Link(
                candidates=candidates_of(parts, top),
                confidence=self.calibration.confidence(parts),
                decision=self.calibration.decide(parts, threshold),
            )
            for parts in found
        ]


class Linkers:
    """Holds the linkers that a model used last. `tuned` has its settings if it learnt to link."""

    def __init__(
        self,
        saved: SavedModel,
        encoder: Encoder,
        tuned: LinkerSettings | None,
        rounding: torch.dtype | None,
    ) -> None:
        self.saved, self.encoder, self.is_tuned = saved, encoder, tuned is not None
        # The links of stored models depend on these defaults.
        self.settings = tuned or LinkerSettings(True, 25, saved.pooling, NGRAM_WEIGHT)
        self.weights = saved.fingerprint  # Its folder may later hold another model.
        if rounding:  # Vectors in another precision are cached apart.
            self.weights += "-" + str(rounding).removeprefix("torch.")
        self._open: dict[object, OpenLinker] = {}
        self._matchers: dict[object, Matcher] = {}

    @cached_property
    def saved_linker(self) -> SavedLinker | None:
        return SavedLinker.beside(self.saved) if self.is_tuned else None

    def get(self, dictionaries: Dictionaries, pooling: Pooling | None) -> OpenLinker:
        sources = sources_of(dictionaries)
        settings = self.settings._replace(pooling=pooling or self.settings.pooling)
        return _kept_open(self._open, sources, settings, partial(self._load, sources, settings))

    def matcher(self, dictionaries: Dictionaries) -> Matcher:
        """Returns the dictionary's matcher, for which no name is embedded."""
        sources = sources_of(dictionaries)

        def load() -> Matcher:
            names = cached_dictionary(sources, True) if sources else self._saved_dictionary()
            return cached_matcher(names)

        return _kept_open(self._matchers, sources, None, load)

    def _load(self, sources: list[Source], settings: LinkerSettings) -> OpenLinker:
        record, strip = self.saved_linker, settings.strip_punctuation
        dictionary = cached_dictionary(sources, strip) if sources else self._saved_dictionary()
        is_scored = record and (not sources or record.was_scored_with(dictionary, self.saved))
        scored = record if is_scored else None
        for note in self._caveats(scored is not None, settings):
            log.warning(note)
        return OpenLinker(
            linker=cached_linker(dictionary, self.encoder, settings, self.weights),
            weights=self.weights,
            splitting=scored.splitting if scored else "none",
            splitting_in_documents=record.splitting if record else "lists",
            dev_calibration=scored.calibration if scored and settings == self.settings else None,
        )

    def _saved_dictionary(self) -> Dictionary:
        if not self.saved_linker:
            remedy = " Or run its finetune again, which keeps one." if self.is_tuned else ""
            raise InputError(f"dictionary: {self.saved.name} has kept none, so give one.{remedy}")
        if SavedLinker.beside(self.saved) != self.saved_linker:
            raise InputError(f"{self.saved.name} has changed since it was loaded. Load it again.")
        return self.saved_linker.load_dictionary(self.saved, self.settings.strip_punctuation)

    def _caveats(self, is_scored_dictionary: bool, settings: LinkerSettings) -> Iterable[str]:
        """Yields what a user who has seen the fine-tuning's score should know."""
        name, record = self.saved.name, self.saved_linker
        if not record:
            if self.is_tuned:
                yield (
                    f"The scores of {name} assumed its task's dictionary, perhaps with labelled "
                    "mentions added. That is not beside it, so it may do worse here."
                )
            return
        if not is_scored_dictionary:
            yield (
                f"This is not the dictionary that {name} was scored with: its {record.split} top1 "
                f"of {record.top1:.1%} assumed {record.described}. Without a dictionary, link uses "
                "that."
            )
        if settings.pooling != self.settings.pooling:
            yield f"{name} was trained and scored with {self.settings.pooling} pooling."
        if record.used_documents:
            yield (
                f"The scores of {name} also used each mention's abstract, for its abbreviations, "
                "and the gold parts of composites. Only annotate expands abbreviations, and you "
                "may give parts with bars between them."
            )


def _kept_open(
    opened: dict[object, T], sources: list[Source], settings: object, load: Callable[[], T]
) -> T:
    """Returns what is open for these files as they are now, or else loads it."""
    files = (file for source in sources for file in chain(*source.inputs()))
    key = repr(sources), tuple((str(file), file.location.stamp()) for file in files), settings
    opened[key] = kept = opened.pop(key, None) or load()  # It is now the last to be closed.
    if len(opened) > MAX_OPEN:
        del opened[next(iter(opened))]
    return kept


def sources_of(dictionaries: Dictionaries) -> list[Source]:
    if dictionaries is None:
        return []
    if not isinstance(dictionaries, list | tuple):
        return [dictionary_source(dictionaries)]
    if not dictionaries:
        raise InputError("dictionary: the list is empty.")
    return list(map(dictionary_source, dictionaries))
