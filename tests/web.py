"""Serves files on this machine, and misbehaves as real servers do."""

import base64
import hashlib
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


@dataclass
class Page:
    body: bytes = b""
    status: int = 200
    headers: dict = field(default_factory=dict)
    has_etag: bool = True
    has_length: bool = True
    is_chunked: bool = False
    """Each byte is then a chunk."""
    cuts: int = 0
    """This many answers end half way."""
    seconds: float = 0
    login: str = ""
    query: str | None = None


class Web(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.pages, self.answers = {}, []
        self.root = f"http://127.0.0.1:{self.server_port}"

    def put(self, path, body=b"", **options):
        self.pages[path] = Page(body.encode() if isinstance(body, str) else body, **options)
        return f"{self.root}/{path}"

    @property
    def downloads(self):
        return self.answers.count(200)

    def stop(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        asked = urlsplit(self.path)
        page = self.server.pages.get(unquote(asked.path[1:]), Page(status=404))
        status, body, headers = page.status, page.body, dict(page.headers)
        if page.has_etag:
            headers["ETag"] = f'"{hashlib.md5(body).hexdigest()}"'
        login = f"Basic {base64.b64encode(page.login.encode()).decode()}"
        if page.login and self.headers["Authorization"] != login:
            status, body = 401, b""
        elif page.query not in (None, asked.query):
            status, body = 403, b""
        elif status == 200 and page.has_etag and self.headers["If-None-Match"] == headers["ETag"]:
            status, body = 304, b""
        if page.is_chunked:
            headers["Transfer-Encoding"] = "chunked"
            body = b"".join(b"1\r\n%c\r\n" % byte for byte in body) + b"0\r\n\r\n"
        elif page.has_length:
            headers["Content-Length"] = len(body)
        self.server.answers.append(status)
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        with suppress(ConnectionError):
            self.wfile.write(body[: len(body) // 2])
            time.sleep(page.seconds)
            if page.cuts:
                page.cuts -= 1
            else:
                self.wfile.write(body[len(body) // 2 :])

    def log_message(self, *_):
        pass


@contextmanager
def serving() -> Iterator[Web]:
    web = Web()
    threading.Thread(target=web.serve_forever, args=[0.01], daemon=True).start()
    try:
        yield web
    finally:
        web.stop()
