"""One file that a user gave us: perhaps compressed, perhaps in a zip archive."""

import codecs
import hashlib
import io
import lzma
import posixpath
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import PurePosixPath
from typing import IO

import pyarrow as pa

from keblm_ray.errors import InputError
from keblm_ray.reading.kinds import PEEK, Kind, recognise
from keblm_ray.store import Location

COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".xz": "xz"}
DAMAGE = (EOFError, lzma.LZMAError, zipfile.BadZipFile, zlib.error)
"""What the standard library raises for a damaged container, where pyarrow raises `OSError`."""
HASHED_WHOLE = 64 << 20
END = 64 << 10
MAX_LINE = 1_000_000
"""Characters. The longest lines of real ontologies have a few thousand."""


@dataclass(frozen=True)
class InputFile:
    """Its errors name the place, and never quote the text."""

    location: Location
    entry: str = ""
    """Its path in the archive, if `location` is one."""
    encoding: str | None = None
    """None is UTF-8, where the user has no key to say otherwise."""
    format: str = ""
    """What it is read as. An error says so if the file is something else."""
    on_digest: Callable[[str], None] | None = field(default=None, compare=False)
    """Is told the SHA-256 of a gzip file that has been read to its end."""

    def __str__(self) -> str:
        return f"{self.location}/{self.entry}" if self.entry else str(self.location)

    @property
    def name(self) -> str:
        return str(self).rpartition("/")[2]

    @property
    def folder(self) -> str:
        return str(self).rpartition("/")[0]

    @property
    def plain_name(self) -> str:
        """`x.xml.gz` is `x.xml`."""
        return PurePosixPath(self.name).stem if self._compression else self.name

    @property
    def stem(self) -> str:
        return PurePosixPath(self.plain_name).stem

    @property
    def suffix(self) -> str:
        """`x.CSV.gz` has `.csv`."""
        return PurePosixPath(self.plain_name).suffix.lower()

    def is_named(self, pattern: str) -> bool:
        return bool(re.fullmatch(pattern, self.plain_name, re.IGNORECASE))

    def beside(self, path: str) -> "InputFile | None":
        """The file at a path that starts from this one's folder, if there is one."""
        if self.entry:
            entry = posixpath.normpath(posixpath.join(posixpath.dirname(self.entry), path))
            return (
                replace(self, entry=entry)
                if entry in open_archive(self.location).NameToInfo
                else None
            )
        whole = posixpath.normpath(f"{self.location.parent.path}/{path}")
        location = replace(self.location, path=whole)
        return replace(self, location=location) if location.is_file() else None

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """Decompressed. Any damage is an `OSError`."""
        with ExitStack() as stack:
            stream = stack.enter_context(self._stored())
            if self.on_digest and self._compression == "gzip":
                stream = _Hashing(stream, self.on_digest)  # type: ignore[assignment]
            if self._compression == "xz":
                stream = stack.enter_context(lzma.open(stream))
            elif self._compression:
                stream = stack.enter_context(pa.input_stream(stream, self._compression))
            yield stream

    @contextmanager
    def open_seekable(self) -> Iterator[IO[bytes]]:
        """For Parquet and workbooks. One that is compressed again is held in memory."""
        if self.entry or self._compression:
            yield io.BytesIO(self.read_bytes())
        else:
            with self.location.open() as stream:
                yield stream

    def read_bytes(self) -> bytes:
        try:
            with self.open() as stream:
                return stream.read()
        except OSError as error:
            raise self.error(f"cannot be read: {error}") from None

    def lines(self, limit: int | None = MAX_LINE, newline: str | None = None) -> Iterator[str]:
        """Each with its ending."""
        number = 0
        try:
            with self.open() as stream, io.TextIOWrapper(stream, self.codec, None, newline) as text:
                while line := text.readline(limit + 2 if limit else -1):
                    number += 1
                    if limit and len(line) > limit and len(line.rstrip("\r\n")) > limit:
                        raise self.line_error(number, f"longer than {limit:,} characters")
                    yield line
        except UnicodeError as error:
            raise self.decoding_error(error, number) from None
        except OSError as error:
            raise self.error(f"cannot be read past line {number}: {error}") from None

    @property
    def codec(self) -> str:
        """Python's name for its encoding."""
        name = codecs.lookup(self.encoding or "utf-8").name
        return "utf-8-sig" if name == "utf-8" else name

    def decoding_error(self, error: UnicodeError, lines_before: int) -> InputError:
        """The decoder was given a block that starts in the line after `lines_before`."""
        if self.suffix in (".xlsx", ".xlsm", ".parquet"):
            return self.error(
                "is a table, not text. Read it with format: table, or save it as text"
            )
        block, start = getattr(error, "object", b""), getattr(error, "start", 0)
        number = lines_before + 1 + len(re.findall(rb"\r\n?|\n", block[:start]))
        problem = f"this is not {(self.encoding or 'utf-8').upper()}. Save the file as UTF-8"
        if self.encoding:
            is_wide = block.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            problem += f", or give the key encoding, such as {'utf-16' if is_wide else 'cp1252'}"
        return self.line_error(number, problem)

    def error(self, problem: str) -> InputError:
        """`problem` goes on from the file's name, as in "has no terms"."""
        return InputError(self.mistaken() or f"{self} {problem}.")

    def line_error(self, number: int, problem: str, unit: str = "line") -> InputError:
        return InputError(self.mistaken() or f"{self}, {unit} {number}: {problem}.")

    def mistaken(self) -> str | None:
        """What it is and what to do, if it is not what it is read as."""
        kind = self.kind()
        if kind is None or {self.format, self.suffix} & set(kind.read_as):
            return None
        if kind.is_format and not self.format:  # A command that takes any text or table.
            return None
        return f"{self} is {kind.description}. {kind.advice}"

    def beginning(self) -> bytes:
        """Its first bytes, past any white space. Empty if it cannot be read."""
        with suppress(OSError), self.open() as stream:
            return stream.read(PEEK).removeprefix(codecs.BOM_UTF8).lstrip()
        return b""

    def kind(self) -> Kind | None:
        if start := self.beginning():
            return recognise(start)
        # A download that failed leaves a web page under the name of a compressed file.
        with suppress(OSError), self._stored() as stream:
            kind = recognise(stream.read(PEEK).lstrip())
            return None if kind and self.name.lower().endswith(kind.read_as) else kind
        return None

    def signature(self) -> str:
        """Changes when the content does, and takes no longer for a corpus than for an ontology.

        A small file is hashed whole. An archive has a checksum of each entry, and a gzip file ends
        with one. For any other large file, the time of its last change counts too.
        """
        if self.entry:
            info = open_archive(self.location).getinfo(self.entry)
            return hashlib.sha256(f"{info.file_size} {info.CRC}".encode()).hexdigest()
        (size, changed), is_gzip = self.location.stamp(), self._compression == "gzip"
        if size <= (END if is_gzip else HASHED_WHOLE):
            return self.location.digest()
        with self.location.open() as stream:
            ends = stream.read(END)
            stream.seek(size - END)
            ends += stream.read(END)
        facts = f"{size} {None if is_gzip else changed}"
        return hashlib.sha256(facts.encode() + ends).hexdigest()

    @property
    def is_long_gzip(self) -> bool:
        """If it was joined from several, its signature misses a change in any but the last."""
        return self._compression == "gzip" and not self.entry and self.location.stamp()[0] > END

    @property
    def _compression(self) -> str | None:
        return COMPRESSIONS.get(PurePosixPath(self.name).suffix.lower())

    @contextmanager
    def _stored(self) -> Iterator[IO[bytes]]:
        try:
            with self._open_entry() if self.entry else self.location.open() as stream:
                yield stream
        except DAMAGE as error:
            raise OSError(str(error) or "it is cut short") from None

    def _open_entry(self) -> IO[bytes]:
        try:
            return open_archive(self.location).open(self.entry)
        except ValueError:
            raise OSError("the archive is damaged") from None
        except RuntimeError:
            problem = "it has a password, or a compression such as Deflate64. Unpack the archive"
            raise OSError(problem) from None


class _Hashing(io.RawIOBase):
    def __init__(self, stream: IO[bytes], on_digest: Callable[[str], None]) -> None:
        self._stream, self._on_digest, self._hash = stream, on_digest, hashlib.sha256()

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        self._hash.update(part := self._stream.read(size))
        if size and not part:
            self._on_digest(self._hash.hexdigest())
        return part


def open_archive(archive: Location) -> zipfile.ZipFile:
    try:
        return _kept_open(archive, archive.stamp())
    except (*DAMAGE, OSError, ValueError, RuntimeError) as error:
        raise InputFile(archive).error(f"cannot be read as a zip archive: {error}") from None


@lru_cache(maxsize=4)
def _kept_open(archive: Location, stamp: tuple[int, int]) -> zipfile.ZipFile:
    """A corpus has thousands of entries, and opening an archive reads the list of them all."""
    return zipfile.ZipFile(archive.open())
