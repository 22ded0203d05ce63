"""Runs an S3 server on the loopback address, and counts the requests and bytes that reach it."""

import os
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.s3_server import BUCKET, S3Server
from keblm_ray.store import Location


@dataclass(frozen=True)
class Traffic:
    requests: float = 0
    read: float = 0
    """This and `written` count bytes, without those of the headers."""
    written: float = 0

    def __add__(self, other: "Traffic") -> "Traffic":
        return Traffic(**{name: count + vars(other)[name] for name, count in vars(self).items()})

    def times(self, factor: float) -> "Traffic":
        return Traffic(**{name: count * factor for name, count in vars(self).items()})

    def as_line(self) -> dict[str, float]:
        return {
            "requests": round(self.requests),
            "read_gb": round(self.read / 1e9, 3),
            "written_gb": round(self.written / 1e9, 3),
        }


class CountingStore:
    def __init__(self) -> None:
        self._counts: dict[str, Traffic] = defaultdict(Traffic)
        self._lock = threading.Lock()

    @property
    def root(self) -> Location:
        return Location.of(f"s3://{BUCKET}")

    def count(self, key: str, read: int, written: int) -> None:
        with self._lock:
            self._counts[key.partition("/")[0]] += Traffic(1, read, written)

    def take_counts(self) -> dict[str, Traffic]:
        """Returns the traffic since the last call, by top-level folder. Listings are under ""."""
        with self._lock:
            counts, self._counts = self._counts, defaultdict(Traffic)
        return counts

    def take_total(self) -> Traffic:
        return sum(self.take_counts().values(), Traffic())


@contextmanager
def counting_store() -> Iterator[CountingStore]:
    """Starts the server in this process, so that it is not part of any child's measured memory."""
    store, earlier = CountingStore(), dict(os.environ)
    with TemporaryDirectory() as folder, S3Server(Path(folder), store.count) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        variables = {
            "AWS_ENDPOINT_URL": address,
            "AWS_ENDPOINT_URL_S3": address,
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "test",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        os.environ.update(variables)
        try:
            yield store
        finally:
            server.shutdown()
            for name in variables:
                del os.environ[name]
            os.environ.update(earlier)
