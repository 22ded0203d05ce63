"""Downloads a file into the cache, unless its server says that the cache has it already.

The messages of `requests` and `urllib3` quote the query, and the address that a redirect leads to.
Both may be secret, so a failure is put into our own words.
"""

import hashlib
import logging
import re
import sys
import threading
import uuid
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from email.message import EmailMessage
from http.client import responses
from itertools import chain
from mimetypes import guess_extension
from pathlib import Path, PurePosixPath
from urllib.parse import unquote, urlsplit

import requests
import tenacity
import urllib3
from filelock import FileLock, Timeout
from tqdm import tqdm

from keblm_ray.errors import InputError
from keblm_ray.sources.reading.files import WEB_PAGE, other_content
from keblm_ray.store import Location, Record, fingerprint
from keblm_ray.store.addresses import Address, file_name
from keblm_ray.store.cache_files import writing_cache
from keblm_ray.store.downloads import downloads_folder, find_kept, keep, kept_folder

log = logging.getLogger(__name__)

BYTES_AT_ONCE = 1 << 18
ATTEMPTS, FIRST_WAIT = 3, 0.5
TIMEOUTS, TIMEOUTS_WITH_A_COPY = (15, 60), (2, 10)
"""These are the seconds to connect, and to wait for more bytes."""
_LOGIN = "Give a user and a password in the address or in ~/.netrc, or sign the address anew"
_ADVICE = {401: _LOGIN, 403: _LOGIN, 404: "An address names one file, and no folder or glob"}
_CONTAINERS = {".gz": b"\x1f\x8b", ".zip": b"PK", ".parquet": b"PAR1"}
_UNKNOWN = ".bin"
"""`mimetypes` gives this ending to `application/octet-stream`."""
_LIBRARY_ERRORS = (requests.RequestException, urllib3.exceptions.HTTPError, ValueError)


class LastDownload(Record):
    """Says what an address gave last time. It is stored under a hash of the address."""

    sha256: str
    name: str
    conditions: dict[str, str]
    """With these headers, the server sends the file only if it has changed."""


class _Failure(Exception):
    """Its text follows the address in a message."""

    def __init__(self, problem: str, may_pass: bool = False, is_cut: bool = False) -> None:
        super().__init__(problem)
        self.may_pass, self.is_cut = may_pass or is_cut, is_cut


def download(address: Address, sha256: str | None) -> Location:
    """Returns the address's present file, or the cache's if the server does not give one."""
    record = downloads_folder() / f"addresses/{fingerprint(address.without_login)}.json"
    before = LastDownload.find_whole(record)
    with _one_at_a_time(record.parent / f"{record.name}.lock", address), _without_library_logs():
        last = LastDownload.find_whole(record)
        if sha256:
            copy = find_kept(sha256, address.name)
        else:
            copy = find_kept(last.sha256, last.name) if last else None
        if copy and (sha256 or last != before):  # Another process has just downloaded it.
            return copy

        def is_worth_repeating(error: BaseException) -> bool:
            return isinstance(error, _Failure) and (error.is_cut if copy else error.may_pass)

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(is_worth_repeating),
            wait=tenacity.wait_exponential(multiplier=FIRST_WAIT),
            stop=tenacity.stop_after_attempt(ATTEMPTS),
            reraise=True,
        )
        try:
            latest = retrying(_request, address, sha256, last if copy else None)
        except _Failure as failure:
            if not copy or failure.is_cut:  # What was cut may be a newer file than the copy.
                raise InputError(f"{address} {failure}.") from None
            log.warning(f"{address} {failure}. The copy in the cache is used.")
            return copy
        if latest != last:
            latest.write(record)
    return kept_folder(latest.sha256) / latest.name


def _request(address: Address, sha256: str | None, last: LastDownload | None) -> LastDownload:
    """Asks for the file, and keeps it unless it is still the one that `last` describes."""
    # A compressed answer has no length to show progress by, and often another ETag.
    headers = {"Accept-Encoding": "identity"} | (last.conditions if last else {})
    timeouts = TIMEOUTS_WITH_A_COPY if last else TIMEOUTS
    try:
        response = requests.get(address.url, headers=headers, stream=True, timeout=timeouts)
    except _LIBRARY_ERRORS as error:
        is_network = isinstance(error, requests.ConnectionError | requests.Timeout)
        raise _Failure(f"cannot be reached: {_cause(error)}", may_pass=is_network) from None
    with response:
        status, conditions = response.status_code, _conditions(response)
        if last and last.conditions and status == 304:
            return last
        if status != 200:
            answer = f"{status} {responses.get(status, '')}".strip()
            advice = f". {_ADVICE[status]}" if status in _ADVICE else ""
            problem = f"cannot be downloaded: the server answers {answer}{advice}"
            raise _Failure(problem, may_pass=status >= 500 or status == 429)
        if last and conditions and conditions == last.conditions:  # Not every server heeds them.
            return last
        name = address.name or _name_from_server(address, response)
        file = _save(response, name, sha256)
        return LastDownload(sha256=file.parent.name, name=file.name, conditions=conditions)


def _save(response: requests.Response, name: str, sha256: str | None) -> Location:
    """Keeps the file if it is whole, and what was asked for."""
    draft, digest = downloads_folder() / uuid.uuid4().hex, hashlib.sha256()
    with writing_cache(), closing(_blocks(response, name)) as blocks:
        with draft.writing() as stream:
            first = next(blocks, b"")
            mistake = _why_not_data(first, name, response)
            for block in chain([first], blocks) if sha256 or not mistake else ():
                digest.update(block)
                stream.write(block)
            found = digest.hexdigest()
            if mistake and found != sha256:
                raise _Failure(mistake)
            if sha256 and found != sha256:
                raise _Failure(
                    f"has the SHA-256 {found}, where sha256 says {sha256}. Nothing was kept. If "
                    "the file is meant to have changed, change that key"
                )
        return keep(draft, found, _with_true_ending(name, first))


def _blocks(response: requests.Response, name: str) -> Generator[bytes, None, None]:
    """Yields the file's bytes, and shows the progress on standard error."""
    # Some servers call a gzip file an encoding of its content, which its name would then belie.
    decodes = not name.lower().endswith((".gz", ".tgz"))
    total, seconds = response.raw.length_remaining, 0.1 if sys.stderr.isatty() else 5
    with tqdm(
        desc=f"Downloading {name}", total=total, unit="B", unit_scale=True, mininterval=seconds
    ) as bar:
        try:
            # Unlike `stream`, this joins small chunks, so that the first block is telling.
            while block := response.raw.read(BYTES_AT_ONCE, decode_content=decodes):
                bar.update(response.raw.tell() - bar.n if total else len(block))
                yield block
        except urllib3.exceptions.HTTPError:
            part = f"{response.raw.tell():,} of {total:,}" if total else f"{bar.n:,}"
            problem = f"was cut off after {part} bytes. Nothing of it was kept, so try again"
            raise _Failure(problem, is_cut=True) from None


def _why_not_data(start: bytes, name: str, response: requests.Response) -> str | None:
    says_html = response.headers.get("Content-Type", "").lower().startswith("text/html")
    problem = other_content(start)
    if problem == WEB_PAGE or (says_html and re.match(rb"\s*<(?!\?xml|rdf:)", start)):
        return (
            "gives a web page, such as a login or a list of files. Give the address that "
            "downloads the file itself"
        )
    ending = PurePosixPath(name).suffix.lower()
    if not start.strip():
        return "gives an empty file"
    if not problem and not start.startswith(_CONTAINERS.get(ending, b"")):
        return f"gives something other than a {ending} file, perhaps a message about a login"
    return problem


def _conditions(response: requests.Response) -> dict[str, str]:
    """Returns the headers that ask whether this answer is still current, if it can be relied on."""
    headers = response.headers
    if "Content-Length" not in headers and not response.raw.chunked:
        return {}  # Nothing would have shown that it was cut.
    if "ETag" in headers:
        return {"If-None-Match": headers["ETag"]}
    # A date has whole seconds, so it would hide a second change in the second of this answer.
    changed = headers.get("Last-Modified")
    return {"If-Modified-Since": changed} if changed and changed != headers.get("Date") else {}


def _name_from_server(address: Address, response: requests.Response) -> str:
    """Names a file whose address does not, as in `/download?id=7`. Readers go by the ending."""
    header = EmailMessage()
    header["Content-Disposition"] = response.headers.get("Content-Disposition", "attachment")
    kind = response.headers.get("Content-Type", "").partition(";")[0].strip()
    last, first = (unquote(urlsplit(url).path) for url in (response.url, address.url))
    ending = guess_extension(kind) or _UNKNOWN
    names = header.get_filename(""), last, first + ending
    return next(filter(None, map(file_name, names)), f"download{ending}")


def _with_true_ending(name: str, start: bytes) -> str:
    """Tells a container that has no name by its first bytes, since the user cannot rename it."""
    endings = (ending for ending in _CONTAINERS if start.startswith(_CONTAINERS[ending]))
    is_unknown = name.endswith(_UNKNOWN)
    return name.removesuffix(_UNKNOWN) + next(endings, _UNKNOWN) if is_unknown else name


def _cause(error: BaseException) -> str:
    """Returns the operating system's words for a failure, or else the name of its kind."""
    cause: BaseException | None = error
    while cause:
        if isinstance(cause, OSError) and not isinstance(cause, requests.RequestException):
            return cause.strerror or str(cause)
        cause = cause.__cause__ or cause.__context__
    return re.sub(r"(?<=[a-z])(?=[A-Z])", " ", type(error).__name__).lower()


@contextmanager
def _one_at_a_time(lock: Location, address: Address) -> Iterator[None]:
    """Waits for another download of the address. That only saves work, so it may do without."""
    with ExitStack() as stack:
        with suppress(OSError, NotImplementedError):
            if lock.is_local:
                held = FileLock(lock.path)
                try:
                    stack.enter_context(held.acquire(blocking=False))
                except Timeout:
                    log.warning(f"Waiting for another process, which is downloading {address}.")
                    stack.enter_context(held.acquire())
                stack.callback(Path(lock.path).unlink, missing_ok=True)
        yield


@contextmanager
def _without_library_logs() -> Iterator[None]:
    """Silences urllib3, which logs each request with its query if a user asks for all logs."""
    loggers = map(logging.getLogger, ("urllib3.connectionpool", "urllib3.connection"))
    thread = threading.get_ident()

    def is_of_another_thread(record: logging.LogRecord) -> bool:
        return record.thread != thread

    with ExitStack() as stack:
        for logger in loggers:
            logger.addFilter(is_of_another_thread)
            stack.callback(logger.removeFilter, is_of_another_thread)
        yield
