"""Run as `python -m tests.store.gcs PORT`: an emulator of Google Cloud Storage.

As with the role `storage.objectUser`, objects may be used, but nothing is told of the bucket.
"""

import re
import sys
import threading
from http import HTTPStatus

from gcp_storage_emulator import server


class Router(server.Router):
    def handle(self, method):
        if not re.fullmatch(r"/storage/v1/b(/[^/?]+)?(\?.*)?", self._request_handler.path):
            return super().handle(method)
        response = server.Response(self._request_handler)
        response.status = HTTPStatus.FORBIDDEN
        return response.close()


if __name__ == "__main__":
    server.Router = Router
    port = int(sys.argv[1])
    server.create_server("127.0.0.1", port, in_memory=True, default_bucket="bucket").start()
    threading.Event().wait()
