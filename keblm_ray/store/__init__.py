"""Keeps files, records and leases, on a disk or in an object store."""

from keblm_ray.store.hashing import fingerprint, hashes, table_fingerprint
from keblm_ray.store.lease import check_lease
from keblm_ray.store.location import Location, in_folder
from keblm_ray.store.record import Record
from keblm_ray.store.transfers import (
    best_effort,
    periodically,
    thread_map,
    thread_pool,
    without_retries,
)

__all__ = [
    "Location",
    "Record",
    "best_effort",
    "check_lease",
    "fingerprint",
    "hashes",
    "in_folder",
    "periodically",
    "table_fingerprint",
    "thread_map",
    "thread_pool",
    "without_retries",
]
