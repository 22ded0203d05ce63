"""Opens the dictionaries that a model is given or has kept, and their matchers, without torch."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from itertools import chain
from typing import Any, TypeVar

from keblm_ray.errors import InputError
from keblm_ray.linking.dictionary import Dictionary
from keblm_ray.linking.dictionary_cache import cached_dictionary, cached_matcher
from keblm_ray.linking.matcher import Matcher
from keblm_ray.linking.saved_linker import SavedLinker
from keblm_ray.model.finding import ModelFolder
from keblm_ray.sources.base import Source
from keblm_ray.sources.given_tables import AnyTable, dictionary_source

T = TypeVar("T")
OneDictionary = str | os.PathLike[str] | Mapping[str, Any] | AnyTable
Dictionaries = OneDictionary | Sequence[OneDictionary] | None
"""A caller gives a path, a table, a source's keys, several of those, or None for the saved one."""
MAX_OPEN = 4


class ModelDictionaries:
    """Holds the matchers that a model used last, and the linker that its fine-tuning saved."""

    def __init__(self, name: str, model: ModelFolder | None) -> None:
        tuned = model.manifest.finetuned if model else None
        self._name = name
        self._linking_model = model if tuned and tuned.links else None
        self._strips_punctuation = bool(tuned and tuned.settings.get("strip_punctuation"))
        self._matchers: dict[object, Matcher] = {}

    @cached_property
    def saved_linker(self) -> SavedLinker | None:
        return SavedLinker.beside(self._linking_model) if self._linking_model else None

    def names(self, sources: list[Source], strip_punctuation: bool) -> Dictionary:
        """Returns the sources' names, or without sources, those that the fine-tuning kept."""
        if sources:
            return cached_dictionary(sources, strip_punctuation)
        model, record = self._linking_model, self.saved_linker
        if not (model and record):
            remedy = " Or run its finetune again, which keeps one." if model else ""
            raise InputError(f"dictionary: {self._name} has kept none, so give one.{remedy}")
        if SavedLinker.beside(model) != record:
            raise changed_since_loading(self._name)
        return record.load_dictionary(model, self._strips_punctuation)

    def was_scored_with(self, dictionary: Dictionary) -> bool:
        model, record = self._linking_model, self.saved_linker
        return bool(model and record and record.was_scored_with(dictionary, model))

    def matcher(self, dictionaries: Dictionaries) -> Matcher:
        """Returns the dictionary's matcher, for which no name is embedded."""
        sources = sources_of(dictionaries)
        return kept_open(
            self._matchers, sources, None, lambda: cached_matcher(self.names(sources, True))
        )


def changed_since_loading(model: str) -> InputError:
    return InputError(f"{model} has changed since it was loaded. Load it again.")


def kept_open(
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
