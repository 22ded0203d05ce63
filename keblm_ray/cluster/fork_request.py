"""A private Ray runs this file to start a worker. It asks the server of `forking.py` for a fork.

Every worker would pay for its imports, so they are all of the standard library.
"""

import json
import os
import socket
import sys

SOCKET_VARIABLE = "KEBLM_FORK_SOCKET"
SETUP_FILE_VARIABLE = "KEBLM_RAY_SETUP_FILE"


def request_fork() -> bool:
    """Returns False if the server has gone, or leaves this worker to Ray."""
    request = {"arguments": sys.argv[1:], "environment": dict(os.environ), "group": os.getpgrp()}
    try:
        with socket.socket(socket.AF_UNIX) as server:
            server.connect(os.environ[SOCKET_VARIABLE])
            socket.send_fds(server, [b"\0"], [sys.stdout.fileno(), sys.stderr.fileno()])
            server.sendall(json.dumps(request).encode())
            server.shutdown(socket.SHUT_WR)
            return server.recv(1) != b""
    except OSError:
        return False


if __name__ == "__main__" and not request_fork():
    os.execv(sys.executable, [sys.executable, os.environ[SETUP_FILE_VARIABLE], *sys.argv[1:]])
