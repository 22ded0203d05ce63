"""A model's linkers. Each stays open for as long as the files of its dictionary stay the same."""

import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any

import torch

from keblm_ray.errors import InputError
from keblm_ray.linking.cache import cached_calibration, cached_dictionary, cached_linker
from keblm_ray.linking.candidate import Candidate, Link
from keblm_ray.linking.confidence import Calibration
from keblm_ray.linking.dictionary import Dictionary
from keblm_ray.linking.kept import KeptLinker, folder_beside
from keblm_ray.linking.linker import Linker, Method, Part, Splitting, candidates_of
from keblm_ray.model.encoder import Encoder
from keblm_ray.model.saved import SavedModel
from keblm_ray.sources.base import Source
from keblm_ray.sources.dictionaries import name_source

log = logging.getLogger(__name__)

OneDictionary = str | os.PathLike[str] | Mapping[str, Any]
Dictionaries = OneDictionary | Sequence[OneDictionary] | None
"""A path or a source's keys, several of those, or the dictionary that a fine-tuning kept."""
OPEN_AT_ONCE = 4


@dataclass
class OpenLinker:
    linker: Linker
    model: str
    """The fingerprint of its weights."""
    splitting: Splitting
    """As its task did, if this is its task's dictionary. Otherwise each answer is one concept."""
    splitting_in_documents: Splitting
    on_dev: Calibration | None

    @cached_property
    def calibration(self) -> Calibration:
        calibration = self.on_dev or cached_calibration(self.linker, self.model)
        log.log(logging.INFO if self.on_dev else logging.WARNING, calibration.describe())
        return calibration

    def link(self, mentions: list[str], top: int) -> list[list[Candidate]]:
        found = self.linker.link(mentions, top, self.splitting)
        return [candidates_of(parts, top) for parts in found]

    def decide(
        self, mentions: list[str], top: int, accept_at: float, in_documents: bool = False
    ) -> list[Link]:
        splitting = self.splitting_in_documents if in_documents else self.splitting
        threshold = self.calibration.threshold(accept_at)
        found = self.linker.link(mentions, top, splitting)
        return [self.decided(parts, top, threshold) for parts in found]

    def decided(self, parts: Sequence[Part], top: int, threshold: float) -> Link:
        return Link(
            candidates=candidates_of(parts, top),
            confidence=self.calibration.confidence(parts),
            decision=self.calibration.decide(parts, threshold),
        )


class Linkers:
    def __init__(
        self, saved: SavedModel, encoder: Encoder, method: Method, half: torch.dtype | None
    ) -> None:
        self.saved, self.encoder, self.method = saved, encoder, method
        self.fingerprint = saved.fingerprint  # Now: its folder may later hold another model.
        if half:  # Its vectors are cached apart.
            self.fingerprint += "-" + str(half).removeprefix("torch.")
        self._open: dict[object, OpenLinker] = {}

    @cached_property
    def kept(self) -> KeptLinker | None:
        return KeptLinker.beside(self.saved) if self._is_tuned else None

    def get(self, dictionaries: Dictionaries, method: Method) -> OpenLinker:
        sources = sources_of(dictionaries)
        files = (file for source in sources for file in chain(*source.inputs()))
        key = repr(sources), tuple((str(file), file.location.stamp()) for file in files), method
        opened = self._open.pop(key, None) or self._opened(sources, method)
        self._open[key] = opened
        if len(self._open) > OPEN_AT_ONCE:
            del self._open[next(iter(self._open))]
        return opened

    def _opened(self, sources: list[Source], method: Method) -> OpenLinker:
        kept, strip_punctuation = self.kept, method.strip_punctuation
        dictionary = cached_dictionary(sources, strip_punctuation) if sources else self._own()
        is_own = kept is not None and (not sources or dictionary.fingerprint == kept.dictionary)
        for note in self._caveats(is_own, method):
            log.warning(note)
        return OpenLinker(
            linker=cached_linker(dictionary, self.encoder, method, self.fingerprint),
            model=self.fingerprint,
            splitting=kept.splitting if kept and is_own else "none",
            splitting_in_documents=kept.splitting if kept else "lists",
            on_dev=kept.calibration if kept and is_own and method == self.method else None,
        )

    def _own(self) -> Dictionary:
        if not self.kept:
            remedy = " Or run its finetune again, which keeps one." if self._is_tuned else ""
            raise InputError(f"dictionary: {self.saved.name} has kept none, so give one.{remedy}")
        if KeptLinker.beside(self.saved) != self.kept:
            raise InputError(f"{self.saved.name} has changed since it was loaded. Load it again.")
        folder = folder_beside(self.saved)
        dictionary = Dictionary.load(folder, self.method.strip_punctuation)
        if dictionary.fingerprint != self.kept.dictionary:
            raise InputError(f"{folder} is damaged. Run its finetune again, which mends it.")
        return dictionary

    def _caveats(self, is_own: bool, method: Method) -> Iterable[str]:
        """What a user who has seen the fine-tuning's score should know."""
        name, kept = self.saved.name, self.kept
        if not kept:
            if self._is_tuned:
                yield (
                    f"The scores of {name} assumed its task's dictionary, perhaps with labelled "
                    "mentions added. That is not beside it, so it may do worse here."
                )
            return
        if not is_own:
            yield (
                f"This is not the dictionary that {name} was scored with: {kept.assumed}. "
                "Without a dictionary, link uses that."
            )
        if method.pooling != self.method.pooling:
            yield f"{name} was trained and scored with {self.method.pooling} pooling."
        if kept.used_documents:
            yield (
                f"The scores of {name} also used each mention's abstract, for its abbreviations, "
                "and the gold parts of composites. Only annotate expands abbreviations, and you "
                "may give parts with bars between them."
            )

    @property
    def _is_tuned(self) -> bool:
        tuned = self.saved.manifest.finetuned
        return tuned is not None and tuned.task == "linking"


def sources_of(dictionaries: Dictionaries) -> list[Source]:
    if dictionaries is None:
        return []
    if not isinstance(dictionaries, list | tuple):
        return [name_source(dictionaries)]  # type: ignore[arg-type]
    if not dictionaries:
        raise InputError("dictionary: the list is empty.")
    return list(map(name_source, dictionaries))
