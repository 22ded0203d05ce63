"""The objectives, sources and tasks that installed packages register as entry points.

keblm-ray registers its own in the same way, in `pyproject.toml`. A recipe or a model file gives
only a name, so it cannot have anything imported that no installed package has registered.
"""

import tomllib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.metadata import EntryPoint, distributions
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar, cast

from keblm_ray.config.parsing import NOT_A_MAPPING, REQUIRED, key_error
from keblm_ray.config.settings import Settings
from keblm_ray.errors import InputError, last_line

S = TypeVar("S", bound=Settings)

PROJECT = "keblm-ray"
PYPROJECT = Path(__file__).parents[2] / "pyproject.toml"
"""This file exists only where the code runs from a checkout."""


class _Registration(NamedTuple):
    package: str
    entry_point: EntryPoint


@dataclass(frozen=True)
class Registry(Generic[S]):
    """The classes of one entry point group, by name. Each is imported when it is first asked for.

    Iteration and `in` import nothing, so a broken package harms only those who use its names.
    """

    group: str
    key: str
    """The key whose value is the name, such as `format`."""
    base: type[Settings]

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self._registrations))

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and name in self._registrations

    def __getitem__(self, name: str) -> type[S]:
        """Returns the class, or raises an `InputError` that says why there is none."""
        if name not in self:
            raise InputError(f"'{name}' is none of {', '.join(map(repr, self))}.")
        (package, entry_point), *others = self._registrations[name]
        if others:
            packages = " and ".join(sorted([package, *(other.package for other in others)]))
            raise InputError(f"'{name}' is registered by {packages}. Uninstall all but one.")
        broken = f"'{name}' comes from the package {package}, whose {entry_point.value}"
        try:
            kind = entry_point.load()
        except Exception as error:  # Importing runs the package's code, which may raise anything.
            cause = f"{type(error).__name__}: {last_line(error)}"
            raise InputError(f"{broken} cannot be imported ({cause}).") from error
        if not (isinstance(kind, type) and issubclass(kind, self.base)):
            raise InputError(f"{broken} is no subclass of {self.base.__name__}.")
        # A run stores its settings with this key, and has to find the class by it again.
        if getattr(kind.model_fields.get(self.key), "default", None) != name:
            raise InputError(f'{broken} lacks `{self.key}: Literal["{name}"] = "{name}"`.')
        if missing := sorted(kind.__abstractmethods__):
            raise InputError(f"{broken} does not define {', '.join(missing)}.")
        return cast(type[S], kind)

    def class_for(self, fields: object) -> type[S]:
        """Returns the class that an entry's `key` names. It is meant for pydantic's validators."""
        if isinstance(fields, self.base):
            return cast(type[S], type(fields))
        if not isinstance(fields, dict):
            raise ValueError(NOT_A_MAPPING)
        if self.key not in fields:
            raise key_error(self.key, REQUIRED)
        try:
            return self[fields[self.key]]
        except InputError as error:
            raise key_error(self.key, str(error)) from error

    def loadable(self) -> dict[str, type[S]]:
        """Imports all the classes, and leaves out those of broken packages."""
        classes = {}
        for name in self:
            with suppress(InputError):
                classes[name] = self[name]
        return classes

    @property
    def _registrations(self) -> dict[str, list[_Registration]]:
        return _all_registrations().get(self.group, {})


@cache
def _all_registrations() -> dict[str, dict[str, list[_Registration]]]:
    """Returns them by group and name, from one pass over the installed packages."""
    packages: dict[str, list[EntryPoint]] = {}
    for distribution in distributions():
        # Only a package with such entry points is worth the time that reading its name takes.
        if "[keblm_ray." in (distribution.read_text("entry_points.txt") or ""):
            packages.setdefault(distribution.name, list(distribution.entry_points))
    if in_checkout := _entry_points_of_checkout():
        packages[PROJECT] = in_checkout
    groups: dict[str, dict[str, list[_Registration]]] = {}
    for package, entry_points in packages.items():
        for point in entry_points:
            names = groups.setdefault(point.group, {})
            names.setdefault(point.name, []).append(_Registration(package, point))
    return groups


def _entry_points_of_checkout() -> list[EntryPoint]:
    """Returns those of the checkout that this code runs from, if any.

    Under `ray job submit --working-dir .` the installed keblm-ray is that of the cluster's image,
    which may be another release with other entry points.
    """
    with suppress(OSError, ValueError):
        project = tomllib.loads(PYPROJECT.read_text("utf-8")).get("project", {})
        if project.get("name") == PROJECT:
            groups = project.get("entry-points", {}).items()
            return [
                EntryPoint(name, value, group)
                for group, entries in groups
                for name, value in entries.items()
            ]
    return []
