"""Serves the part of S3 that pyarrow uses, since moto is too slow for 100,000 requests."""

import io
import re
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlsplit

BUCKET = "bucket"
HEADERS = {"ETag": '"0"', "Last-Modified": "Thu, 01 Jan 2026 00:00:00 GMT"}


@dataclass(frozen=True)
class Answer:
    status: int = 200
    body: bytes = b""
    headers: dict[str, str] = field(default_factory=dict)


class S3Server(ThreadingHTTPServer):
    """Stores objects as files in `folder`. Their keys must need no escaping in XML.

    It calls `count` with each request's key, the bytes sent and the bytes received.
    """

    request_queue_size = 256

    def __init__(self, folder: Path, count: Callable[[str, int, int], None]) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.count = folder, count
        self.objects: dict[str, Path] = {}
        self.uploads: dict[str, dict[int, bytes]] = {}

    def read(self, key: str, byte_range: str | None, is_head: bool) -> Answer:
        if not (file := self.objects.get(key)):
            return Answer(404, b"<Error><Code>NoSuchKey</Code></Error>")
        size = file.stat().st_size
        if is_head:
            return Answer(headers={"Content-Length": str(size)})
        first, last = map(int, re.findall(r"\d+", byte_range)) if byte_range else (0, size - 1)
        with file.open("rb") as stream:
            stream.seek(first)
            content = stream.read(last + 1 - first)
        return Answer(206, content, {"Content-Range": f"bytes {first}-{last}/{size}"})

    def listing(self, query: dict[str, str]) -> Answer:
        """Lists keys. It ignores the delimiter, which pyarrow gives only to ask if any exist."""
        prefix, after = query.get("prefix", ""), query.get("continuation-token", "")
        keys = sorted(key for key in list(self.objects) if key.startswith(prefix) and key > after)
        page = keys[: int(query.get("max-keys", 1000))]
        xml = f"<KeyCount>{len(page)}</KeyCount>"
        for key in page:
            size = self.objects[key].stat().st_size
            xml += f"<Contents><Key>{key}</Key><Size>{size}</Size></Contents>"
        if len(page) < len(keys):
            xml += "<IsTruncated>true</IsTruncated>"
            xml += f"<NextContinuationToken>{page[-1]}</NextContinuationToken>"
        return _xml("ListBucketResult", xml)

    def upload(self, key: str, query: dict[str, str], content: bytes) -> Answer:
        if "uploads" in query:
            self.uploads[id := uuid.uuid4().hex] = {}
            return _xml("InitiateMultipartUploadResult", f"<UploadId>{id}</UploadId>")
        if "partNumber" in query:
            self.uploads[query["uploadId"]][int(query["partNumber"])] = content
            return Answer()
        parts = self.uploads.pop(query["uploadId"]) if "uploadId" in query else {1: content}
        file = self.folder / uuid.uuid4().hex
        file.write_bytes(b"".join(parts[number] for number in sorted(parts)))
        self.objects[key] = file
        return _xml("CompleteMultipartUploadResult", '<ETag>"0"</ETag>')

    def delete(self, keys: list[str]) -> Answer:
        for key in keys:
            if file := self.objects.pop(key, None):
                file.unlink()
        return _xml("DeleteResult", "")

    def handle_error(self, *_: object) -> None:
        """Ignores errors. A killed client breaks its connections, and other faults reach it."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True
    server: S3Server

    def handle_any(self) -> None:
        url, content = urlsplit(self.path), self._content()
        key = unquote(url.path).removeprefix(f"/{BUCKET}").removeprefix("/")
        answer = self._answer(key, dict(parse_qsl(url.query, keep_blank_values=True)), content)
        body = b"" if self.command == "HEAD" else answer.body
        self.server.count(key, len(body), len(content))
        self.send_response_only(answer.status)
        for header in (HEADERS | {"Content-Length": str(len(body))} | answer.headers).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body)

    do_HEAD = do_GET = do_PUT = do_POST = do_DELETE = handle_any

    def _answer(self, key: str, query: dict[str, str], content: bytes) -> Answer:
        if self.command == "DELETE":
            return self.server.delete([key])
        if "delete" in query:
            return self.server.delete(re.findall("<Key>(.*?)</Key>", content.decode()))
        if self.command in ("PUT", "POST"):
            return self.server.upload(key, query, content)
        if key:
            return self.server.read(key, self.headers["Range"], is_head=self.command == "HEAD")
        return self.server.listing(query)

    def _content(self) -> bytes:
        if self.headers["Transfer-Encoding"] == "chunked":
            content = _unchunked(self.rfile)
        else:
            content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        is_chunked_again = "aws-chunked" in self.headers.get("Content-Encoding", "")
        return _unchunked(io.BytesIO(content)) if is_chunked_again else content


def _unchunked(stream: io.BufferedIOBase) -> bytes:
    chunks = []
    while size := int(stream.readline().partition(b";")[0], 16):
        chunks.append(stream.read(size))
        stream.readline()
    while stream.readline().strip():  # Trailers, such as a checksum.
        pass
    return b"".join(chunks)


def _xml(root: str, content: str) -> Answer:
    return Answer(body=f"<{root}>{content}</{root}>".encode())
