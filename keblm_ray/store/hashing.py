"""Computes hashes that are the same in every process and on every machine, unlike Python's."""

import json
from hashlib import blake2b, sha256

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

HASHES = 2**63
"""A hash is at least 0 and less than this."""
BLOCK = 32_768
"""At most this many texts are held as Python objects at one time."""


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
    result, prefix = np.empty(len(texts), np.int64), salt.encode()
    for start in range(0, len(texts), BLOCK):
        block = texts.slice(start, BLOCK)
        distinct = pc.unique(block)
        digests = [
            blake2b(prefix + text, digest_size=8).digest()
            for text in distinct.cast(pa.binary()).to_pylist()
        ]
        unsigned = np.frombuffer(b"".join(digests), "<u8")
        result[start : start + BLOCK] = unsigned[pc.index_in(block, distinct).to_numpy()] >> 1
    return result


def row_hashes(table: pa.Table) -> NDArray[np.int64]:
    cells = (column.cast(pa.string()) for column in table.columns)
    return hashes(pc.binary_join_element_wise(*cells, "\t"))
