"""Run as `python -m tests.cluster.s3 PORT FOLDER`: moto's S3, which can be made to misbehave.

Each rule is a file in FOLDER, and the requests that it hits are listed in `RULE.hits`.

| Rule | It holds | Effect |
| --- | --- | --- |
| `refuse` | A pattern | A write whose path and query match is refused. |
| `stall` | A pattern | Such a write hangs until the file is gone, and is refused then. |
| `deny` | A pattern | Reads are refused too. |
| `fail` | A pattern | Such a request gets an error that S3's client does not itself retry. |
| `flaky` | N | One request in N fails: with that error, with a 503, or with half an answer. |
| `policy` | An IAM policy | What it does not allow is refused. |
| `count` | A pattern | None. |
"""

import io
import itertools
import json
import logging
import re
import sys
import time
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug import Request, Response
from werkzeug.serving import run_simple


def error(status, code):
    return Response(f"<Error><Code>{code}</Code><Message>Not now</Message></Error>", status)


def needs(request):
    """The actions that IAM would check, each with its resource."""
    bucket, _, key = request.path[1:].partition("/")
    if "delete" in request.args:
        keys = re.findall("<Key>(.*?)</Key>", request.get_data(as_text=True))
        return [("s3:DeleteObject", f"{bucket}/{each}") for each in keys]
    if not key:
        return [("s3:ListBucket" if request.method in ("GET", "HEAD") else "s3:Other", bucket)]
    removal = "AbortMultipartUpload" if "uploadId" in request.args else "DeleteObject"
    action = {"GET": "GetObject", "HEAD": "GetObject", "DELETE": removal}
    return [(f"s3:{action.get(request.method, 'PutObject')}", f"{bucket}/{key}")]


def allows(policy, action, path):
    resources = (x for s in policy["Statement"] if action in s["Action"] for x in s["Resource"])
    return any(fnmatchcase(f"arn:aws:s3:::{path}", each) for each in resources)


class Server:
    def __init__(self, folder):
        self.folder, self.numbers = folder, itertools.count(1)
        self.moto = DomainDispatcherApplication(create_backend_app)

    def rule(self, name):
        with suppress(FileNotFoundError):
            return (self.folder / name).read_text()

    def hit(self, name, request):
        with (self.folder / f"{name}.hits").open("a") as hits:
            hits.write(f"{request.method} {request.full_path}\n")
        return True

    def matches(self, name, request):
        pattern = self.rule(name)
        return pattern and re.search(pattern, request.full_path) and self.hit(name, request)

    def refuses(self, request):
        is_write = request.method not in ("GET", "HEAD")
        if is_write and self.matches("stall", request):
            while self.rule("stall"):
                time.sleep(0.1)
            return True
        if (policy := self.rule("policy")) and not all(
            allows(json.loads(policy), *each) for each in needs(request)
        ):
            return self.hit("policy", request)
        return self.matches("deny", request) or (is_write and self.matches("refuse", request))

    def answer(self, request):
        body = request.get_data()
        self.matches("count", request)
        if self.refuses(request):
            return error(403, "AccessDenied")
        if self.matches("fail", request):
            return error(400, "Unheard")
        turn, rest = divmod(next(self.numbers), int(self.rule("flaky") or 2**62))
        if not rest and self.hit("flaky", request) and turn % 3:
            return error(400, "Unheard") if turn % 3 == 1 else error(503, "SlowDown")
        again = request.environ | {"wsgi.input": io.BytesIO(body)}
        response = Response.from_app(self.moto, again, buffered=True)
        if not rest:  # Done, but the connection breaks.
            response.response = [response.data[: len(response.data) // 2]]
        return response


if __name__ == "__main__":
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    app = Request.application(Server(Path(sys.argv[2])).answer)
    run_simple("127.0.0.1", int(sys.argv[1]), app, threaded=True)
