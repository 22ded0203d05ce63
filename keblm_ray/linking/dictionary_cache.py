"""Caches what a dictionary gives without a model: its names, and the matcher's patterns.

Each file of the cache is named by a fingerprint of what determines it, so it is never out of date.
One that is damaged is made again.
"""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain

import pyarrow as pa

from keblm_ray.linking.dictionary import FILES, Dictionary
from keblm_ray.linking.matcher import VERSION as MATCHER_VERSION
from keblm_ray.linking.matcher import Matcher
from keblm_ray.linking.patterns import Patterns
from keblm_ray.linking.settings import VERSION
from keblm_ray.sources.base import Source
from keblm_ray.sources.reading.files import InputFile
from keblm_ray.store import Location, fingerprint
from keblm_ray.store.cache_files import is_whole, write_checksum, writing_cache
from keblm_ray.store.location import cache_folder

log = logging.getLogger(__name__)


def content_of(sources: Sequence[Source]) -> object:
    """Returns all that decides which names the sources give, for a fingerprint."""
    return [
        [
            source.model_dump(mode="json", include=source.content_keys()),
            source.version,
            list(map(_file_content, chain(*source.inputs()))),
        ]
        for source in sources
    ]


def cached_dictionary(sources: Sequence[Source], strip_punctuation: bool) -> Dictionary:
    read = partial(Dictionary.read, sources, strip_punctuation)
    return cached_names(content_of(sources), strip_punctuation, read)


def cached_matcher(dictionary: Dictionary) -> Matcher:
    """Returns a matcher whose patterns are mapped from the cache, so that processes share them."""
    folder = (
        dictionaries_folder()
        / "patterns"
        / fingerprint(VERSION, MATCHER_VERSION, dictionary.fingerprint)
    )

    def build() -> Patterns:
        log.info(f"Indexing the dictionary's {len(dictionary.names):,} names.")
        return Patterns.of(dictionary)

    return Matcher(dictionary, Patterns(*cached_tables(folder, Patterns._fields, build)))


def cached_names(
    content: object, strip_punctuation: bool, make: Callable[[], Dictionary]
) -> Dictionary:
    folder = dictionaries_folder() / "names" / fingerprint(VERSION, content, strip_punctuation)
    if all(is_whole(folder / name) for name in FILES):
        return Dictionary.load(folder, strip_punctuation)
    dictionary = make()
    with writing_cache():
        dictionary.store(folder)
        for name in FILES:
            write_checksum(folder / name)
    return dictionary


def cached_tables(
    folder: Location, names: Sequence[str], build: Callable[[], Sequence[pa.Table]]
) -> list[pa.Table]:
    files = [folder / f"{name}.arrow" for name in names]
    if not all(map(is_whole, files)):
        for table, file in zip(build(), files, strict=True):
            with writing_cache():
                file.write_mappable(table)
                write_checksum(file)
    return [file.map_table() for file in files]


def dictionaries_folder() -> Location:
    return cache_folder() / "dictionaries"


def _file_content(file: InputFile) -> str:
    return file.location.digest() if file.is_long_gzip else file.signature()
