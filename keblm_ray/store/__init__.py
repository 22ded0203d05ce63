"""Files, records and claims, on a disk or in an object store."""

from keblm_ray.store.hashing import fingerprint, hashes, table_fingerprint
from keblm_ray.store.location import Location, in_folder
from keblm_ray.store.periodic import best_effort, repeating
from keblm_ray.store.record import Record
from keblm_ray.store.retrying import without_retries
from keblm_ray.store.threads import in_threads

__all__ = [
    "Location",
    "Record",
    "best_effort",
    "fingerprint",
    "hashes",
    "in_folder",
    "in_threads",
    "repeating",
    "table_fingerprint",
    "without_retries",
]
