"""Describes a data set by its downloads, and makes its files in the folder `data/`."""

import gzip
import hashlib
import tarfile
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal

from pydantic import Field

from benchmarks.annotators.corpus import CORPUS, write_corpus
from benchmarks.linking.tables import CONVERTERS
from benchmarks.open_data.medquad import answers
from keblm_ray.config.settings import Settings, Sha256, read_yaml, validate
from keblm_ray.errors import InputError
from keblm_ray.sources.reading.files import InputFile, open_archive
from keblm_ray.sources.reading.locating import locate
from keblm_ray.store import Location, Record, fingerprint

SETS = Path(__file__).with_name("sets.yaml")


class Download(Settings):
    sha256: Sha256
    """It is that of the download, or with `convert` that of what is made from it."""
    to: str = ""
    """The file gets this path, and is compressed if only this name ends in `.gz`."""
    unpack: dict[str, str] = Field({})
    """An archive's files, or its folders if they end in `/`, get these paths."""
    convert: Literal["medquad"] | None = None

    def files(self, address: str) -> Iterator[tuple[str, bytes]]:
        """Yields the path and the content of each file that the download gives."""
        if self.convert:
            content = answers(_members(locate(address)))
            if hashlib.sha256(content).hexdigest() != self.sha256:
                raise InputError(f"{address} does not have the content that is pinned.")
            yield self.to, content
        elif self.unpack:
            for name, content in _members(locate(address, self.sha256), tuple(self.unpack)):
                start = next(filter(name.startswith, self.unpack))
                yield self.unpack[start] + name.removeprefix(start), content
        else:
            yield self.to, locate(address, self.sha256).read_bytes()


class DataSet(Settings):
    about: str
    terms: str
    downloads: dict[str, Download] = Field({})
    """The keys are addresses."""
    needs: list[str] = Field([])
    """It is made from these sets, which come before it."""


class Made(Record):
    """Marks a set as finished. It is written last."""

    inputs: str
    sizes: dict[str, int]
    """Holds the size of each of the set's files, by its path."""


def read_sets(file: Path = SETS) -> dict[str, DataSet]:
    return {name: validate(DataSet, keys) for name, keys in read_yaml(Location.of(file)).items()}


def make(name: str, sets: dict[str, DataSet], data: Path, mirror: str | None) -> bool:
    """Makes whatever of a set is missing, and returns whether there was anything to do."""
    mark = Location.of(data / f".made/{name}.json")
    parts = (sets[part].model_dump(include={"downloads"}) for part in (name, *sets[name].needs))
    inputs, made = fingerprint(*parts), Made.find_whole(mark)
    if made and made.inputs == inputs and made.sizes == _sizes(data, list(made.sizes)):
        return False
    files = []
    for address, download in sets[name].downloads.items():
        address = f"{mirror.rstrip('/')}/{address.partition('://')[2]}" if mirror else address
        files += [_store(data / path, content) for path, content in download.files(address)]
    if name in CONVERTERS:
        CONVERTERS[name](data / name, tables := data / "tables" / name)
        files += tables.iterdir()
    if name == "corpus":
        write_corpus(data)
        files.append(data / CORPUS)
    paths = [str(file.relative_to(data)) for file in files]
    Made(inputs=inputs, sizes=_sizes(data, paths)).write(mark)
    return True


def _store(file: Path, content: bytes) -> Path:
    """Writes a file unless it is there. One of the user's own is neither replaced nor doubled."""
    compresses = file.suffix == ".gz" and not content.startswith(b"\x1f\x8b")
    if compresses and file.with_suffix("").exists():  # The tasks' globs would read both.
        file, compresses = file.with_suffix(""), False
    if not file.exists():
        packed = gzip.compress(content, compresslevel=6, mtime=0) if compresses else content
        Location.of(file).write_bytes(packed)
        return file
    with suppress(EOFError, gzip.BadGzipFile, zlib.error):
        if (gzip.decompress(file.read_bytes()) if compresses else file.read_bytes()) == content:
            return file
    raise InputError(f"{file} is not the file that our figures use. Move it away to get that.")


def _members(archive: Location, starts: tuple[str, ...] = ("",)) -> Iterator[tuple[str, bytes]]:
    """Yields the name and the content of each file in an archive whose name starts as given."""
    if archive.name.endswith(".tar.gz"):
        with archive.open() as stream, tarfile.open(fileobj=stream) as tar:
            for member in tar:
                if member.name.startswith(starts) and (content := tar.extractfile(member)):
                    yield member.name, content.read()
        return
    for name in sorted(open_archive(archive).namelist()):
        if name.startswith(starts) and not name.endswith("/"):
            yield name, InputFile(archive, name).read_bytes()


def _sizes(data: Path, paths: list[str]) -> dict[str, int]:
    return {path: (data / path).stat().st_size for path in paths if (data / path).is_file()}
