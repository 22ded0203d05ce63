"""Keeps linkers on disk: the one that a fine-tuning saves, and a cache for any dictionary.

Each file of the cache is named by a fingerprint of what determines it, so it is never out of date.
One that is damaged is made again. A saved linker cannot be, so its damage is an error.
"""

import json
import logging
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import Any, Self

import pyarrow as pa
import torch
from pydantic import Field
from torch import Tensor

from keblm_ray.errors import DamageError
from keblm_ray.linking.approximate import VERSION as INDEX_VERSION
from keblm_ray.linking.approximate import Tables
from keblm_ray.linking.calibration import Calibration
from keblm_ray.linking.calibration_fit import calibrate
from keblm_ray.linking.dictionary import FILES, Dictionary
from keblm_ray.linking.index import Vectors
from keblm_ray.linking.linker import VERSION, Linker, LinkerSettings, Splitting, unit_vectors
from keblm_ray.linking.matcher import VERSION as MATCHER_VERSION
from keblm_ray.linking.matcher import Matcher
from keblm_ray.linking.patterns import Patterns
from keblm_ray.model.encoder import Encoder
from keblm_ray.model.loader import SavedModel
from keblm_ray.sources.base import Source
from keblm_ray.sources.reading.files import InputFile
from keblm_ray.store import Location, Record, fingerprint
from keblm_ray.store.cache_files import is_whole, write_checksum, writing_cache
from keblm_ray.store.location import cache_folder
from keblm_ray.store.record import Checksums, checksums_of, damaged_files

log = logging.getLogger(__name__)

LINKER_FOLDER, LINKER_RECORD = "linker", "linker.json"
LINKER_FILES = LINKER_RECORD, *FILES
BYTES_HELD = 2**28
"""This much of a dictionary's vectors stays in memory. Each search maps the rest from the disk."""
_MEND = "Run its finetune again, which mends it."


class SavedLinker(Record):
    """A fine-tuning saves this record beside `model/`, so that the model links as it was scored.

    It is not in the model's folder, which people share: the names may be licensed, and the added
    mentions may be clinical text.
    """

    model: str
    """The linker belongs to the model whose manifest has this fingerprint."""
    dictionary: str
    """The dictionary beside the record has this fingerprint."""
    described: str
    """Describes that dictionary, for messages."""
    split: str
    """The model scored `top1` on this split."""
    top1: float
    splitting: Splitting
    used_documents: bool
    """Says whether that score had the help of the mentions' abstracts."""
    calibration: Calibration
    checksums: Checksums = Field({})

    @classmethod
    def beside(cls, saved: SavedModel) -> Self | None:
        try:
            linker = cls.read(linker_folder(saved) / LINKER_RECORD)
        except OSError:  # Those who may read the model need not be allowed to read this.
            return None
        except DamageError:
            raise DamageError(linker_folder(saved) / LINKER_RECORD, _MEND) from None
        return linker if linker.model == saved.manifest.fingerprint else None

    @classmethod
    def upgrade(cls, fields: dict[str, Any], file: Location) -> dict[str, Any]:
        """Checks the record itself, where a wrong digit would silently change the decisions."""
        if "checksum" in fields or "checksums" in fields:
            stated = fields.pop("checksum")
            if stated != fingerprint(fields):
                raise DamageError(file)
        return fields

    def store(self, dictionary: Dictionary, out: Location) -> None:
        discard_linker(out)
        dictionary.store(folder := out / LINKER_FOLDER)
        fields = json.loads(self.model_dump_json()) | {"checksums": checksums_of(folder, FILES)}
        content = json.dumps(fields | {"checksum": fingerprint(fields)}, indent=2)
        (folder / LINKER_RECORD).write_bytes(f"{content}\n".encode())

    def load_dictionary(self, saved: SavedModel, strip_punctuation: bool) -> Dictionary:
        """Returns the dictionary beside the record, in today's spelling."""
        folder = linker_folder(saved)
        if damaged := damaged_files(folder, self.checksums):
            raise DamageError(folder / damaged[0], _MEND)
        try:
            stored = Dictionary.load(folder, strip_punctuation)
            is_same = stored.fingerprint == self.dictionary
        except (KeyError, ValueError, pa.ArrowException):  # Parquet does not check its own footer.
            is_same = False
        if not is_same:
            raise DamageError(folder, _MEND)
        if stored.has_todays_spelling:
            return stored
        return _cached_names(self.dictionary, strip_punctuation, stored.respelt)

    def was_scored_with(self, dictionary: Dictionary, saved: SavedModel) -> bool:
        """An earlier linker knew its dictionary by another spelling, which has to be renewed."""
        if self.calibration.version == VERSION:
            return dictionary.fingerprint == self.dictionary
        own = self.load_dictionary(saved, dictionary.strip_punctuation)
        return dictionary.fingerprint == own.fingerprint


def linker_folder(saved: SavedModel) -> Location:
    assert saved.folder is not None
    return saved.folder.parent / LINKER_FOLDER


def discard_linker(out: Location) -> None:
    if (out / LINKER_FOLDER / LINKER_RECORD).exists():
        for name in LINKER_FILES:
            (out / LINKER_FOLDER / name).delete()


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
    return _cached_names(content_of(sources), strip_punctuation, read)


def cached_linker(
    dictionary: Dictionary, encoder: Encoder, settings: LinkerSettings, weights: str
) -> Linker:
    """Returns a linker with cached vectors. `weights` is the fingerprint of the encoder."""
    name = fingerprint(VERSION, weights, settings.pooling, settings.max_length)
    folder, total, done = _cache() / "vectors" / name, len(dictionary.names), 0

    def embed(texts: list[str]) -> Vectors:
        """Keeps a file for each block, so that embedding resumes after the last whole one."""
        nonlocal done
        file = folder / f"{fingerprint(texts)}.arrow"
        embed_block = partial(_write_vectors, encoder, settings, pa.array(texts), file)
        if not is_whole(file):
            log.info(f"Embedding the dictionary: {done:,} of {total:,} names done.")
            embed_block()
        done += len(texts)
        vectors = _memory_map(file)
        if done * vectors[0].nbytes > BYTES_HELD:
            return partial(_map_again, file, file.stamp(), embed_block)
        held = vectors.clone()
        return lambda: held

    def keep(build: Callable[[], Tables]) -> Tables:
        key = fingerprint(INDEX_VERSION, name, settings, dictionary.fingerprint)
        return Tables(*_cached_tables(_cache() / "indexes" / key, Tables._fields, build))

    return Linker(dictionary, encoder, settings, embed, keep)


def cached_matcher(dictionary: Dictionary) -> Matcher:
    """Returns a matcher whose patterns are mapped from the cache, so that processes share them."""
    folder = _cache() / "patterns" / fingerprint(VERSION, MATCHER_VERSION, dictionary.fingerprint)

    def build() -> Patterns:
        log.info(f"Indexing the dictionary's {len(dictionary.names):,} names.")
        return Patterns.of(dictionary)

    return Matcher(dictionary, Patterns(*_cached_tables(folder, Patterns._fields, build)))


def cached_calibration(linker: Linker, weights: str) -> Calibration:
    name = fingerprint(VERSION, weights, linker.settings, linker.dictionary.fingerprint)
    file = _cache() / "calibrations" / f"{name}.json"
    if is_whole(file):
        return Calibration.read(file)
    calibration = calibrate(linker)
    with writing_cache():
        calibration.write(file)
        write_checksum(file)
    return calibration


def _cached_names(
    content: object, strip_punctuation: bool, make: Callable[[], Dictionary]
) -> Dictionary:
    folder = _cache() / "names" / fingerprint(VERSION, content, strip_punctuation)
    if all(is_whole(folder / name) for name in FILES):
        return Dictionary.load(folder, strip_punctuation)
    dictionary = make()
    with writing_cache():
        dictionary.store(folder)
        for name in FILES:
            write_checksum(folder / name)
    return dictionary


def _cached_tables(
    folder: Location, names: Sequence[str], build: Callable[[], Sequence[pa.Table]]
) -> list[pa.Table]:
    files = [folder / f"{name}.arrow" for name in names]
    if not all(map(is_whole, files)):
        for table, file in zip(build(), files, strict=True):
            with writing_cache():
                file.write_mappable(table)
                write_checksum(file)
    return [file.map_table() for file in files]


def _write_vectors(
    encoder: Encoder, settings: LinkerSettings, names: pa.Array, file: Location
) -> None:
    distinct = names.dictionary_encode()
    vectors = unit_vectors(encoder, settings, distinct.dictionary.to_pylist()).cpu().numpy()
    column = pa.FixedShapeTensorArray.from_numpy_ndarray(vectors[distinct.indices.to_numpy()])
    with writing_cache():
        file.write_mappable(pa.table({"vector": column}))
        write_checksum(file)


def _map_again(file: Location, stamp: tuple[int, int], embed_block: Callable[[], None]) -> Tensor:
    """A linker may stay open for days, in which time its file may be deleted or changed."""
    if file.stamp() != stamp and not is_whole(file):
        embed_block()
    return _memory_map(file)


def _file_content(file: InputFile) -> str:
    return file.location.digest() if file.is_long_gzip else file.signature()


def _memory_map(file: Location) -> Tensor:
    vectors = file.map_table()["vector"].chunk(0).to_numpy_ndarray()
    with warnings.catch_warnings(action="ignore"):  # torch warns of read-only memory. We only read.
        return torch.from_numpy(vectors)


def _cache() -> Location:
    return cache_folder() / "dictionaries"
