"""Finds and opens the files that a user gives, which may be compressed or lie in a zip archive.

fsspec only translates globs here. Its own search finds nothing below a folder such as `my [2024]`,
and its files would bypass the retries of `Location`.
"""

import codecs
import hashlib
import io
import lzma
import posixpath
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import PurePosixPath
from typing import IO, Any

import pyarrow as pa
from fsspec.utils import glob_translate

from keblm_ray.errors import GIVEN_COPY, InputError
from keblm_ray.sources.reading.folders import (
    HIDDEN,
    is_dangling,
    second_names,
    visible_files,
    warn_once,
)
from keblm_ray.store import Location

MAX_LINE = 1_000_000
"""A line may have this many characters. The longest of real ontologies have a few thousand."""
MAX_ROW, MAX_COLUMNS = 4 * MAX_LINE, 16_384
"""A row of several lines may have so many characters, and a table so many columns, as in Excel."""
MAX_PACKING, SMALL_CONTENT = 200, 64 << 20
"""Content of more bytes than the second number may be at most the first times its packed size.
Real text packs to a fifth, and sparse tables to a fiftieth."""
HASHED_WHOLE, HASHED_END = 64 << 20, 64 << 10
"""A signature hashes a file of up to the first size whole, and otherwise this much of each end."""
_PEEK = 4096
ANY_NAME = (".*",)
NOT_NOTES = r"(?!readme|licen[cs]e)"
"""A pattern for file names starts with this to pass over the notes that come with a data set."""
CONVERT_ONTOLOGY = "Give OBO, RDF/XML or OBO Graph JSON, or convert it with `robot convert`"
GIVE_PUBMED = "Give PubMed's XML, from efetch or the baseline files, or the abstracts as a table"
_UNSUPPORTED = {
    "tar|tgz|7z|rar": "Unpack it, and give the folder",
    "xls|ods": "Save it as .xlsx without a password, or as CSV",
    "ttl|nt|ofn|omn|owx|jsonld": CONVERT_ONTOLOGY,
    "nbib|ris|nxml": GIVE_PUBMED,
    "pdf|docx?|odt|rtf": "Give its text or its table",
    "db|sqlite3?|duckdb|pkl|pickle|rds|rdata|arrow|feather": "Export its rows as CSV or Parquet",
}
"""A file with one of these endings is refused with this advice."""
WEB_PAGE = "is a web page, as a failed download or a login leaves it. Download the file itself"
_OTHER_CONTENT = {
    rb"(?is)(<\?.*?\?>\s*+|<!--.*?-->\s*+){0,3}<(!doctype html|html|head|body)[\s>]": WEB_PAGE,
    rb"version https://git-lfs": "is a pointer of Git LFS. Fetch the file with `git lfs pull`",
    rb"%PDF-\d|\{\\rtf1": "is PDF or RTF, whatever its name says. Give its text or its table",
}
"""A file that starts in one of these ways is not what its name says."""
_OTHER_STARTS = ("<", "version ", "%PDF", "{\\rtf", *" \t\r\n")
_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".xz": "xz"}
_DAMAGE = (EOFError, lzma.LZMAError, zipfile.BadZipFile, zlib.error)
"""The standard library raises these for a damaged container, where pyarrow raises `OSError`."""
_TOO_DENSE = f"unpacks to over {MAX_PACKING} times its size, as real data does not"


@dataclass(frozen=True)
class InputFile:
    """Opens one input file. Its errors name the file and the line, and never quote the text."""

    location: Location
    entry: str = ""
    """If `location` is an archive, the file has this path within it."""
    encoding: str | None = None
    """The encoding is None, which means UTF-8, where a user has no key for it."""
    on_digest: Callable[[str], None] | None = field(default=None, compare=False)
    """This is called with the SHA-256 of a gzip file once that has been read to its end."""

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
        """Returns the name without the ending of a compression: `x.xml` for `x.xml.gz`."""
        return PurePosixPath(self.name).stem if self._compression else self.name

    @property
    def stem(self) -> str:
        return PurePosixPath(self.plain_name).stem

    @property
    def suffix(self) -> str:
        """Returns the ending of the plain name, in lower case: `.csv` for `x.CSV.gz`."""
        return PurePosixPath(self.plain_name).suffix.lower()

    @property
    def codec(self) -> str:
        name = codecs.lookup(self.encoding or "utf-8").name
        return "utf-8-sig" if name == "utf-8" else name

    def is_named(self, pattern: str) -> bool:
        return bool(re.fullmatch(pattern, self.plain_name, re.IGNORECASE))

    def beside(self, path: str) -> "InputFile | None":
        """Returns the file at a path that starts from this one's folder, if there is one."""
        if self.entry:
            entry = posixpath.normpath(posixpath.join(posixpath.dirname(self.entry), path))
            exists = entry in open_archive(self.location).NameToInfo
            return replace(self, entry=entry) if exists else None
        absolute = posixpath.normpath(f"{self.location.parent.path}/{path}")
        location = replace(self.location, path=absolute)
        return replace(self, location=location) if location.is_file() else None

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """Opens the decompressed bytes. Reading a damaged or cut container raises `OSError`."""
        try:
            with ExitStack() as stack:
                stream = stack.enter_context(self._open_stored())
                if self.on_digest and self._compression == "gzip":
                    stream = _HashingReader(stream, self.on_digest)  # type: ignore[assignment]
                if self._compression == "xz":  # pyarrow has no codec for it.
                    stream = stack.enter_context(lzma.open(stream))
                elif self._compression:
                    stream = stack.enter_context(pa.input_stream(stream, self._compression))
                if self.entry or self._compression:
                    stream = stack.enter_context(io.BufferedReader(_Unpacked(stream, self)))
                yield stream
        except _DAMAGE as error:
            raise OSError(str(error) or "it is cut short") from None

    def open_seekable(self) -> IO[bytes]:
        """Opens Parquet or a workbook. One that is compressed again is held in memory."""
        is_packed = self.entry or self._compression
        return io.BytesIO(self.read_bytes()) if is_packed else self.location.open()

    def stored_size(self) -> int:
        if self.entry:
            return open_archive(self.location).getinfo(self.entry).compress_size
        return self.location.stamp()[0]

    def check_unpacked(self, unpacked: int, small: int = SMALL_CONTENT) -> None:
        """Refuses a file that states a content of `unpacked` bytes, if it is too small for that."""
        if unpacked > max(small, MAX_PACKING * self.stored_size()):
            raise self.error(_TOO_DENSE)

    def read_bytes(self) -> bytes:
        try:
            with self.open() as stream:
                return stream.read()
        except OSError as error:
            raise self.error(f"cannot be read: {error}") from None

    def start(self, size: int) -> bytes:
        """Returns the first bytes, or none if the file cannot be read."""
        with suppress(OSError), self.open() as stream:
            return stream.read(size)
        return b""

    def beginning(self) -> bytes:
        """Returns the first bytes past any white space."""
        return self.start(_PEEK).removeprefix(codecs.BOM_UTF8).lstrip()

    def lines(self, limit: int | None = MAX_LINE, newline: str | None = None) -> Iterator[str]:
        """Yields each line with its ending. With a `limit`, a web page is refused too."""
        number = 0
        try:
            with self.open() as stream, io.TextIOWrapper(stream, self.codec, None, newline) as text:
                while line := text.readline(limit + 2 if limit else -1):
                    number += 1
                    may_be_other = number == 1 and line.startswith(_OTHER_STARTS)
                    if limit and may_be_other and (problem := self._other_content()):
                        raise InputError(problem)
                    if number == 1 and 3 * line.count("\0") > len(line):  # As in unmarked UTF-16.
                        raise self.read_error(UnicodeError(), 0)
                    if limit and len(line) > limit and len(line.rstrip("\r\n")) > limit:
                        raise self.line_error(number, f"longer than {limit:,} characters")
                    yield line
        except (UnicodeError, OSError) as error:
            raise self.read_error(error, number) from None

    def text(self, advice: str) -> str:
        """Returns the whole text with its own line endings. `advice` is for a long one."""
        lines, length = list[str](), 0
        for line in self.lines(newline=""):
            lines.append(line)
            length += len(line)
            if length > MAX_LINE:
                raise self.error(
                    f"is too long for one document, at over {MAX_LINE:,} characters. {advice}"
                )
        return "".join(lines)

    def error(self, problem: str) -> InputError:
        """Returns an error in which `problem` follows the file's name, as in "has no terms"."""
        return InputError(self.diagnose() or f"{self} {problem}.")

    def line_error(self, number: int, problem: str, unit: str = "line") -> InputError:
        return InputError(self.diagnose() or f"{self}, {unit} {number}: {problem}.")

    def read_error(self, error: UnicodeError | OSError, lines_read: int) -> InputError:
        """Words a failure to read or to decode the block that follows `lines_read` lines."""
        if isinstance(error, OSError):
            return self.error(f"cannot be read past line {lines_read}: {error}")
        if self.suffix in (".xlsx", ".xlsm", ".parquet"):
            advice = "Read it with format: table, or save it as text"
            return self.error(f"is a table, not text. {advice}")
        block, start = getattr(error, "object", b""), getattr(error, "start", 0)
        number = lines_read + 1 + len(re.findall(rb"\r\n?|\n", block[:start]))
        problem = f"this is not {(self.encoding or 'utf-8').upper()}. Save the file as UTF-8 text"
        if self.encoding:
            problem += ", or give the key encoding, such as cp1252 or utf-16"
        if number == 1:
            problem += ". If it is not text, its name must say so, as with .gz, .zip or .xlsx"
        return self.line_error(number, problem)

    def diagnose(self) -> str | None:
        """Says why the file is no data at all, if so. That is clearer than any reader's error."""
        if problem := self.unsupported() or self._other_content():
            return problem
        is_empty = any(len(start) < _PEEK and not start.strip() for start in self._starts())
        if is_empty and self.suffix not in (".ann", ".con"):  # A note may have no annotations.
            return f"{self} is empty. Download or export it again, or remove it."
        return None

    def unsupported(self) -> str | None:
        """Says what to give instead, if the name is that of a kind of file that we do not read."""
        for endings, advice in _UNSUPPORTED.items():
            if re.fullmatch(endings, self.suffix[1:]):
                return f"{self} cannot be read: {self.suffix} files are not supported. {advice}."
        return None

    def signature(self) -> str:
        """Returns a hash that changes with the content, and is quick for a file of any size.

        A small file is hashed whole. An archive has a checksum of each entry, and a gzip file ends
        with one. For any other large file, its `Location.stamp` counts too.
        """
        if copy := GIVEN_COPY.search(self.location.path):  # Its bytes depend on pyarrow's version.
            return copy[1]
        if self.entry:
            info = open_archive(self.location).getinfo(self.entry)
            return hashlib.sha256(f"{info.file_size} {info.CRC}".encode()).hexdigest()
        (size, changed), is_gzip = self.location.stamp(), self._compression == "gzip"
        if size <= (HASHED_END if is_gzip else HASHED_WHOLE):
            return self.location.digest()
        with self.location.open() as stream:
            ends = stream.read(HASHED_END)
            stream.seek(size - HASHED_END)
            ends += stream.read(HASHED_END)
        facts = f"{size} {None if is_gzip else changed}"
        return hashlib.sha256(facts.encode() + ends).hexdigest()

    @property
    def is_long_gzip(self) -> bool:
        """Says whether the signature would miss a change in any gzip member but the last."""
        is_gzip = self._compression == "gzip" and not self.entry
        return is_gzip and self.location.stamp()[0] > HASHED_END

    @property
    def _compression(self) -> str | None:
        return _COMPRESSIONS.get(PurePosixPath(self.name).suffix.lower())

    def _other_content(self) -> str | None:
        problem = next(filter(None, map(other_content, self._starts())), None)
        return f"{self} {problem}." if problem else None

    def _starts(self) -> Iterator[bytes]:
        """Yields the first bytes as stored and as decompressed, since a `.gz` may not be one."""
        for open in (self._open_stored, self.open) if self._compression else (self.open,):
            with suppress(OSError, *_DAMAGE), open() as stream:
                yield stream.read(_PEEK).removeprefix(codecs.BOM_UTF8)

    def _open_stored(self) -> IO[bytes]:
        if not self.entry:
            return self.location.open()
        try:
            return open_archive(self.location).open(self.entry)
        except ValueError:
            raise OSError("the archive is damaged") from None
        except RuntimeError:
            problem = "it has a password, or a compression such as Deflate64. Unpack the archive"
            raise OSError(problem) from None


class _HashingReader(io.RawIOBase):
    def __init__(self, stream: IO[bytes], on_digest: Callable[[str], None]) -> None:
        self._stream, self._on_digest, self._hash = stream, on_digest, hashlib.sha256()

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        self._hash.update(part := self._stream.read(size))
        if size and not part:
            self._on_digest(self._hash.hexdigest())
        return part


class _Unpacked(io.RawIOBase):
    """Ends a stream that unpacks to far more than its file could really hold."""

    def __init__(self, stream: IO[bytes], file: InputFile) -> None:
        self._stream, self._file, self._count, self._limit = stream, file, 0, SMALL_CONTENT

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        block = self._stream.read(len(buffer))
        buffer[: len(block)] = block
        self._count += len(block)
        if self._count > self._limit:  # Only now is the size worth a request to a store.
            self._limit = MAX_PACKING * self._file.stored_size()
        if self._count > self._limit:
            raise OSError(f"it {_TOO_DENSE}. If it is sound, unpack it")
        return len(block)


def other_content(start: bytes) -> str | None:
    """Says what a file is that begins with these bytes, if that is no data."""
    start = start[:_PEEK].removeprefix(codecs.BOM_UTF8).lstrip()
    return next((_OTHER_CONTENT[sign] for sign in _OTHER_CONTENT if re.match(sign, start)), None)


def find_files(
    path: str | Location, names: Sequence[str], encoding: str | None = None
) -> list[InputFile]:
    """Returns the file at `path`, or those of a folder, an archive or a glob that fit `names`.

    Releases hold the same content in several forms, so the first of the patterns `names` that fits
    any file decides. Files are in the order of their names, whatever their folder.
    """
    target = Location.of(path) if isinstance(path, str) else path
    found = all_files(target)
    is_given = len(found) == 1 and (str(found[0]) == str(target) or found[0].location == target)
    files = found if is_given else _select_by_name(found, names, target)
    refuse_dangling([*files, *(file for file in found if not file.suffix)])  # Those may be folders.
    files = [replace(file, encoding=encoding) for file in each_once(files)]
    return sorted(files, key=lambda file: (file.name, str(file)))


def refuse_dangling(files: Sequence[InputFile]) -> None:
    for file in files:
        if is_dangling(file.location):
            raise InputError(
                f"{file} is a link to something that does not exist. Mend or remove it."
            )


def each_once(files: Sequence[InputFile]) -> list[InputFile]:
    """Leaves out the paths that lead, through a link, to another of the files."""
    second = second_names(file.location for file in files if not file.entry)
    if second:
        [(path, first), *others] = second.items()
        more = f" So are {len(others):,} more." if others else ""
        warn_once(f"{path} is {first} by a link, and is read once.{more}")
    return [file for file in files if file.location not in second]


def one_file(location: Location) -> InputFile:
    """Returns the file at `location`, or the only one in the archive there."""
    if location.exists() and not location.is_file():
        raise InputError(f"{location} is not a file.")
    first, *others = find_files(location, ANY_NAME)
    if others:
        raise InputError(f"{location} holds several files. Give one, as in {first}.")
    return first


def all_files(target: Location) -> list[InputFile]:
    """Returns all files at `target` but the hidden ones. An archive in a folder is not opened."""
    if target.is_file():
        return _archive_files(target) if is_archive(target) else [InputFile(target)]
    if target.exists():
        return _folder_files(target)
    root = glob_root(target)
    pattern = target.path[len(root.path) + 1 :]
    matches, found = re.compile(glob_translate(pattern)).match, []
    if is_archive(root) and root.is_file():
        files = _archive_files(root)
        found = [file for file in files if f"{file.entry}/".startswith(f"{pattern}/")]
        found = found or [file for file in files if matches(file.entry)]
    elif root != target and root.exists() and not root.is_file():
        files = _folder_files(root)
        found = [file for file in files if matches(file.location.path[len(root.path) + 1 :])]
    if not found:
        raise InputError(f"{target} does not exist.")
    return found


def glob_root(target: Location) -> Location:
    """Returns the folder or archive where a glob starts. A name that exists is never a pattern."""
    while re.search(r"(?i)[*?\[]|\.zip/", target.path) and not target.exists():
        target = target.parent
    return target


def open_archive(archive: Location) -> zipfile.ZipFile:
    try:
        return _cached_archive(archive, archive.stamp())
    except (*_DAMAGE, OSError, ValueError, RuntimeError) as error:
        raise InputFile(archive).error(f"cannot be read as a zip archive: {error}") from None


@lru_cache(maxsize=4)
def _cached_archive(archive: Location, stamp: tuple[int, int]) -> zipfile.ZipFile:
    """Keeps an archive open, since opening one reads the list of its thousands of entries."""
    return zipfile.ZipFile(archive.open())


def _select_by_name(
    found: list[InputFile], names: Sequence[str], target: Location
) -> list[InputFile]:
    # Mirrors keep checksums and notes beside their data, and people the archive that they unpacked.
    archives = [file.location for file in found if not file.entry and is_archive(file.location)]
    if selected := _first_fit(found, names):
        with suppress(InputError):
            found = found + _archive_files(*archives)
    else:
        found = _archive_files(*archives) or found
        selected = _first_fit(found, names)
    if not selected:
        hint = next(filter(None, map(InputFile.unsupported, found)), "")
        problem = f"has no file whose name fits: {' or '.join(names)}"
        raise InputError(f"{target} {problem}. {hint}".strip())
    read = set(map(_content_name, selected))
    fitting = (file for file in found if any(map(file.is_named, names)))
    if others := [file for file in fitting if _content_name(file) not in read]:
        more = f", and {len(others) - 1:,} more" if others[1:] else ""
        warn_once(f"Passed over {others[0]}{more}. To read that too, give it a path of its own.")
    return selected


def _first_fit(files: list[InputFile], names: Sequence[str]) -> list[InputFile]:
    fits = ([file for file in files if file.is_named(pattern)] for pattern in names)
    return next(filter(None, fits), [])


def _content_name(file: InputFile) -> str:
    """Returns the same name for files that are merely other forms of one content."""
    return re.sub(r"snapshot|full|delta|\d{8}", "", file.stem.lower())


def _folder_files(folder: Location) -> list[InputFile]:
    return list(map(InputFile, visible_files(folder)))


def _archive_files(*archives: Location) -> list[InputFile]:
    return [
        InputFile(archive, name)
        for archive in archives
        for name in dict.fromkeys(open_archive(archive).namelist())
        if name and not name.endswith("/") and not HIDDEN.search(name.removeprefix("./"))
    ]


def is_archive(file: Location) -> bool:
    return file.name.lower().endswith(".zip")
