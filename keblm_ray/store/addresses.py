"""Takes an `http://` or `https://` address apart: what is asked for, and what may be shown."""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Self
from urllib.parse import quote, unquote, urlsplit

from keblm_ray.errors import printable, without_secrets

_PAGE_ENDINGS = r"php\d?|aspx?|ashx|jsp|cgi|cfm|pl|py|rb|do|action|html?|v\d+"
"""A name with such an ending is the server's program, and not the file that it sends."""
_LONGEST_NAME = 200


def is_address(path: str) -> bool:
    return path.lstrip()[:8].lower().startswith(("http://", "https://"))


def escaped(address: str) -> str:
    """Escapes spaces and quotation marks, at which `without_secrets` would stop. Drops a `#` part.

    Raises a `ValueError` that does not repeat the address, whose password may be the mistake.
    """
    address = quote(address.strip(), safe="%/:?#[]@!$&()*+,;=")
    with suppress(ValueError):
        parts = urlsplit(address)
        # A bare / in a password would make a host of its first part, and a path of the rest.
        is_unclear = re.search("@|:$", parts.netloc) and "@" in "".join(parts[2:])
        if parts.hostname and parts.port != 0 and not is_unclear:
            return address.partition("#")[0]
    raise ValueError(
        "this address has no valid host and port. In a password, write /, ? and # as %2F, %3F "
        "and %23, and after one, write @ as %40"
    )


@dataclass(frozen=True)
class Address:
    """Names a file on a web server. `str` gives it without its user, password and query."""

    url: str = field(repr=False)
    inside: str = field(default="", compare=False)
    """If the file is a zip archive, the address may go on with this path or glob within it."""

    @classmethod
    def of(cls, text: str) -> Self:
        parts = urlsplit(escaped(text))
        file, *inside = re.split(r"(?i)(?<=\.zip)/", parts.path, maxsplit=1)
        url = parts._replace(path=file).geturl()
        return cls(url, unquote("".join(inside)).strip("/"))

    def __str__(self) -> str:
        return without_secrets(self.url)

    @property
    def without_login(self) -> str:
        """Keeps the query, which may say which file is meant as well as who asks."""
        parts = urlsplit(self.url)
        return parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()

    @property
    def name(self) -> str | None:
        return file_name(unquote(urlsplit(self.url).path))


def file_name(path: str) -> str | None:
    """Returns a path's last part, fit for a disk, if it ends as the name of a data file does."""
    name = printable(re.split(r"[/\\]", path)[-1]).strip()
    name = name.encode()[-_LONGEST_NAME:].decode(errors="ignore")
    return name if re.search(rf"(?i).\.(?!({_PAGE_ENDINGS})$)[a-z]\w{{0,7}}$", name) else None
