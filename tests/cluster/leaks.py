"""What a command that a test has started listens on, lets others read, and leaves behind."""

import ipaddress
import socket
from contextlib import suppress

import psutil

from tests.cluster.machines import is_running, kill, until

SECONDS_TO_END = 10


class Watch:
    """Follows a command's own processes, and the folder that it was given as its TMPDIR."""

    def __init__(self, pid, temporary):
        self.driver, self.temporary = psutil.Process(pid), temporary
        self.processes = {self.driver}
        self.listeners = set()
        """Each is a process's title, with an address and a port."""
        self.modes = {}
        """Each entry of the temporary folder has had this mode."""

    def add(self, pid):
        """Also follows a process of the command's that is no longer its descendant."""
        self.processes.add(psutil.Process(pid))

    def look(self):
        with suppress(psutil.NoSuchProcess):
            self.processes.update(self.driver.children(recursive=True))
        for process in filter(is_running, self.processes):
            with suppress(psutil.NoSuchProcess):
                for found in process.net_connections("inet"):
                    is_udp_server = found.type == socket.SOCK_DGRAM and not found.raddr
                    if found.status == psutil.CONN_LISTEN or is_udp_server:
                        self.listeners.add((" ".join(process.cmdline()).strip(), *found.laddr))
        for entry in self.temporary.iterdir():
            with suppress(FileNotFoundError):
                self.modes[entry.name] = entry.stat().st_mode & 0o777

    def signal_all(self, number):
        """Does what Slurm does to a job. The driver comes last, which is the worst order."""
        self.look()
        for process in [*self.processes - {self.driver}, self.driver]:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def assert_private(self):
        assert self.listeners
        assert [found for found in self.listeners if not is_loopback(found[1])] == []
        assert set(self.modes.values()) == {0o700}

    def assert_nothing_is_left(self):
        try:
            with suppress(AssertionError):  # The one below names what is left.
                until(lambda: not self._left(), SECONDS_TO_END)
            assert self._left() == []
        finally:
            kill(self.processes)

    def _left(self):
        return [*filter(is_running, self.processes), *self.temporary.iterdir()]


def is_loopback(text):
    address = ipaddress.ip_address(text)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback
