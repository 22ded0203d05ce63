"""Adds to the cache of `dictionary_cache.py` a model's vectors, index and calibration."""

import logging
import warnings
from collections.abc import Callable
from functools import partial

import pyarrow as pa
import torch
from torch import Tensor

from keblm_ray.linking.approximate import VERSION as INDEX_VERSION
from keblm_ray.linking.approximate import Tables
from keblm_ray.linking.calibration import Calibration
from keblm_ray.linking.calibration_fit import calibrate
from keblm_ray.linking.dictionary import Dictionary
from keblm_ray.linking.dictionary_cache import cached_tables, dictionaries_folder
from keblm_ray.linking.index import Vectors
from keblm_ray.linking.linker import Linker, unit_vectors
from keblm_ray.linking.settings import VERSION, LinkerSettings
from keblm_ray.model.encoder import Encoder
from keblm_ray.store import Location, fingerprint
from keblm_ray.store.cache_files import is_whole, write_checksum, writing_cache

log = logging.getLogger(__name__)

BYTES_HELD = 2**28
"""This much of a dictionary's vectors stays in memory. Each search maps the rest from the disk."""


def cached_linker(
    dictionary: Dictionary, encoder: Encoder, settings: LinkerSettings, weights: str
) -> Linker:
    """Returns a linker with cached vectors. `weights` is the fingerprint of the encoder."""
    name = fingerprint(VERSION, weights, settings.pooling, settings.max_length)
    folder, total, done = dictionaries_folder() / "vectors" / name, len(dictionary.names), 0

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
        index = dictionaries_folder() / "indexes" / key
        return Tables(*cached_tables(index, Tables._fields, build))

    return Linker(dictionary, encoder, settings, embed, keep)


def cached_calibration(linker: Linker, weights: str) -> Calibration:
    name = fingerprint(VERSION, weights, linker.settings, linker.dictionary.fingerprint)
    file = dictionaries_folder() / "calibrations" / f"{name}.json"
    if is_whole(file):
        return Calibration.read(file)
    calibration = calibrate(linker)
    with writing_cache():
        calibration.write(file)
        write_checksum(file)
    return calibration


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


def _memory_map(file: Location) -> Tensor:
    vectors = file.map_table()["vector"].chunk(0).to_numpy_ndarray()
    with warnings.catch_warnings(action="ignore"):  # torch warns of read-only memory. We only read.
        return torch.from_numpy(vectors)
