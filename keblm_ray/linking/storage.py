"""Keeps linkers on disk: the one that a fine-tuning saves, and a cache for any dictionary.

Each file of the cache is named by a fingerprint of what determines it, so it is never out of date.
"""

import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Self

import pyarrow as pa
import torch
from torch import Tensor

from keblm_ray.errors import InputError
from keblm_ray.linking.calibration import Calibration
from keblm_ray.linking.calibration_fit import calibrate
from keblm_ray.linking.dictionary import FILES, Dictionary
from keblm_ray.linking.index import Vectors
from keblm_ray.linking.linker import VERSION, Linker, LinkerSettings, Splitting, unit_vectors
from keblm_ray.model.encoder import Encoder
from keblm_ray.model.loader import SavedModel
from keblm_ray.sources.base import Source
from keblm_ray.sources.reading.files import InputFile
from keblm_ray.store import Location, Record, fingerprint, without_retries
from keblm_ray.store.location import cache_folder

log = logging.getLogger(__name__)

LINKER_FOLDER, LINKER_RECORD = "linker", "linker.json"
LINKER_FILES = LINKER_RECORD, *FILES
BYTES_HELD = 2**28
"""This much of a dictionary's vectors stays in memory. Each search maps the rest from the disk."""
_DAMAGED = "is damaged. Delete it: it is only a cache."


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

    @classmethod
    def beside(cls, saved: SavedModel) -> Self | None:
        try:
            linker = cls.read(linker_folder(saved) / LINKER_RECORD)
        except OSError:  # Those who may read the model need not be allowed to read this.
            return None
        return linker if linker.model == saved.manifest.fingerprint else None

    def store(self, dictionary: Dictionary, out: Location) -> None:
        discard_linker(out)
        dictionary.store(out / LINKER_FOLDER)
        self.write(out / LINKER_FOLDER / LINKER_RECORD)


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
    folder = _cache() / "names" / fingerprint(VERSION, content_of(sources), strip_punctuation)
    if (folder / "dictionary.json").exists():
        try:
            return Dictionary.load(folder, strip_punctuation)
        except InputError:
            raise InputError(f"{folder} {_DAMAGED}") from None
    dictionary = Dictionary.read(sources, strip_punctuation)
    with _writing_cache():
        dictionary.store(folder)
        Record().write(folder / "dictionary.json")
    return dictionary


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
        if not file.exists():
            log.info(f"Embedding the dictionary: {done:,} of {total:,} names done.")
            _write_vectors(encoder, settings, texts, file)
        done += len(texts)
        vectors = _memory_map(file)
        if done * vectors[0].nbytes > BYTES_HELD:
            return lambda: _memory_map(file)
        held = vectors.clone()
        return lambda: held

    return Linker(dictionary, encoder, settings, embed)


def cached_calibration(linker: Linker, weights: str) -> Calibration:
    name = fingerprint(VERSION, weights, linker.settings, linker.dictionary.fingerprint)
    file = _cache() / "calibrations" / f"{name}.json"
    if not (calibration := Calibration.find(file)):
        calibration = calibrate(linker)
        with _writing_cache():
            calibration.write(file)
    return calibration


def _write_vectors(
    encoder: Encoder, settings: LinkerSettings, texts: list[str], file: Location
) -> None:
    rows = {text: row for row, text in enumerate(dict.fromkeys(texts))}
    distinct = unit_vectors(encoder, settings, list(rows)).cpu().numpy()
    column = pa.FixedShapeTensorArray.from_numpy_ndarray(distinct[[rows[text] for text in texts]])
    with _writing_cache():
        file.write_mappable(pa.table({"vector": column}))


def _file_content(file: InputFile) -> str:
    return file.location.digest() if file.is_long_gzip else file.signature()


def _memory_map(file: Location) -> Tensor:
    try:
        vectors = file.map_table()["vector"].chunk(0).to_numpy_ndarray()
    except pa.ArrowInvalid:
        raise InputError(f"{file} {_DAMAGED}") from None
    with warnings.catch_warnings(action="ignore"):  # torch warns of read-only memory. We only read.
        return torch.from_numpy(vectors)


def _cache() -> Location:
    return cache_folder() / "dictionaries"


@contextmanager
def _writing_cache() -> Iterator[None]:
    try:
        with without_retries():
            yield
    except OSError as error:
        problem = f"Cannot write the cache. Set KEBLM_CACHE to another folder. {error}"
        raise OSError(problem) from None
