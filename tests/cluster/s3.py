"""Run as `python -m tests.cluster.s3 PORT FOLDER`: moto's S3, which can be made to misbehave.

A write whose path matches the pattern in `FOLDER/refuse` is refused. One that matches
`FOLDER/stall` hangs until that file is gone, and is refused then. `FOLDER/deny` refuses reads too.
"""

import logging
import re
import sys
import time
from pathlib import Path

from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import run_simple

REFUSAL = b"<Error><Code>AccessDenied</Code><Message>Not now</Message></Error>"


def matches(rule, path):
    try:
        found = re.search(rule.read_text() or "$^", path)
    except FileNotFoundError:
        return False
    if found:
        with rule.with_suffix(".hits").open("a") as hits:
            hits.write(path + "\n")
    return found


def serve(port, folder):
    moto = DomainDispatcherApplication(create_backend_app)

    def app(environ, start_response):
        path, is_write = environ["PATH_INFO"], environ["REQUEST_METHOD"] not in ("GET", "HEAD")
        if is_write and matches(folder / "stall", path):
            while (folder / "stall").exists():
                time.sleep(0.1)
        elif not any(matches(folder / rule, path) for rule in ("deny", "refuse")[: 1 + is_write]):
            return moto(environ, start_response)
        start_response("403 Forbidden", [("Content-Type", "application/xml")])
        return [REFUSAL]

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    run_simple("127.0.0.1", port, app, threaded=True)


if __name__ == "__main__":
    serve(int(sys.argv[1]), Path(sys.argv[2]))
