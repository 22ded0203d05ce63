"""Computes hashes that are the same in every process and on every machine, unlike Python's."""

import json
from collections.abc import Sequence
from hashlib import blake2b, sha256

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

HASHES = 2**63
"""A hash is at least 0 and less than this."""
BLOCK = 32_768
"""At most this many texts are held as Python objects at one time."""
_ODD = np.uint64(0x9E3779B97F4A7C15)


def fingerprint(*parts: object) -> str:
    """Returns a short hash of JSON values. A result is stored under the hash of its inputs."""
    return sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def table_fingerprint(*tables: pa.Table) -> str:
    """Returns a short hash of the tables' values, however they are laid out in memory."""
    digest = sha256()
    for column in (column for table in tables for column in table.columns):
        for start in range(0, len(column), BLOCK):
            digest.update(json.dumps(column.slice(start, BLOCK).to_pylist()).encode())
    return digest.hexdigest()[:16]


def hashes(texts: pa.Array | pa.ChunkedArray, salt: str = "") -> NDArray[np.int64]:
    """Returns the 63-bit BLAKE2 hash of each text."""
    result, salted = np.empty(len(texts), np.int64), blake2b(salt.encode(), digest_size=8)
    for start in range(0, len(texts), BLOCK):
        block, digests = _one_array(texts.slice(start, BLOCK)).dictionary_encode(), []
        for text in block.dictionary.cast(pa.binary()).to_pylist():
            state = salted.copy()  # Making a new one takes longer than the hash itself.
            state.update(text)
            digests.append(state.digest())
        unsigned = np.frombuffer(b"".join(digests), "<u8")
        result[start : start + BLOCK] = unsigned[block.indices.to_numpy()] >> 1
    return result


def shared_hashes(columns: Sequence[pa.ChunkedArray]) -> list[NDArray[np.int64]]:
    """Returns the `hashes` of each column, and computes each only once for all of them."""
    chunks = [chunk for column in columns for chunk in column.chunks]
    encoded = _one_array(pa.chunked_array(chunks, columns[0].type)).dictionary_encode()
    keys = hashes(encoded.dictionary)[encoded.indices.to_numpy()]
    return np.split(keys, np.cumsum([len(column) for column in columns[:-1]], dtype=int))


def quick_hashes(texts: pa.Array | pa.ChunkedArray) -> NDArray[np.uint64]:
    """Hashes each text's length and last 64 bytes, several times as fast as `hashes`.

    Equal texts get equal numbers, and others nearly always differ. Never store these.
    """
    blocks = (_one_array(texts.slice(start, BLOCK)) for start in range(0, len(texts), BLOCK))
    return np.concatenate([np.empty(0, np.uint64), *map(_quick_hashes, blocks)])


def _quick_hashes(texts: pa.Array) -> NDArray[np.uint64]:
    """Mixes in eight bytes of every text at a time, from its end backwards."""
    array = texts.cast(pa.large_binary())
    _, offsets, content = array.buffers()
    offsets = np.frombuffer(offsets, np.int64, len(array) + 1, 8 * array.offset)
    padded = bytes(8) + memoryview(content or b"")[offsets[0] : offsets[-1]]
    word_before = np.ndarray(len(padded) - 7, "<u8", padded, strides=1)
    ends, lengths = offsets[1:] - offsets[0], np.diff(offsets)
    result = lengths.astype(np.uint64) * _ODD
    for back in range(0, min(64, lengths.max()), 8):
        rows = np.flatnonzero(lengths > back) if lengths.min() <= back else slice(None)
        other_bits = 8 * np.maximum(0, 8 + back - lengths[rows]).astype(np.uint64)
        mixed = (result[rows] ^ word_before[ends[rows] - back] >> other_bits) * _ODD
        result[rows] = mixed ^ mixed >> 32
    return result


def _one_array(texts: pa.Array | pa.ChunkedArray) -> pa.Array:
    return texts.combine_chunks() if isinstance(texts, pa.ChunkedArray) else texts


def row_hashes(table: pa.Table) -> NDArray[np.int64]:
    cells = (column.cast(pa.string()) for column in table.columns)
    return hashes(pc.binary_join_element_wise(*cells, "\t"))
