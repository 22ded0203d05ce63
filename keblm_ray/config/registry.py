"""Finds the objectives, sources and tasks that installed packages register as entry points.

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
from typing import Generic, TypeVar, cast

from keblm_ray.config.settings import NOT_A_MAPPING, REQUIRED, Settings, key_error
from keblm_ray.errors import InputError, last_line

S = TypeVar("S", bound=Settings)

PROJECT = "keblm-ray"
PYPROJECT = Path(__file__).parents[2] / "pyproject.toml"
"""This file exists only where the code runs from a checkout."""
STORED_SCHEMA = Path(__file__).with_name("recipe.schema.json")
"""This is the schema of recipes where no other package registers anything."""


@dataclass(frozen=True)
class Registry(Generic[S]):
    """Maps the names in one entry point group to classes, and imports each when it is asked for.

    Iteration and `in` import nothing, so a broken package harms only those who use its names.
    """

    group: str
    key: str
    """This key of a recipe or task file gives the name, as `format` does for a source."""
    base: type[Settings]

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(name for group, name in _all_registrations() if group == self.group))

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and (self.group, name) in _all_registrations()

    def __getitem__(self, name: str) -> type[S]:
        """Returns the class, or raises an `InputError` that says why there is none."""
        if name not in self:
            raise InputError(f"'{name}' is none of {', '.join(map(repr, self))}.")
        by_package = _all_registrations()[self.group, name]
        if len(by_package) > 1:
            packages = " and ".join(sorted(by_package))
            raise InputError(f"'{name}' is registered by {packages}. Uninstall all but one.")
        [(package, entry_point)] = by_package.items()
        broken = f"'{name}' comes from the package {package}, whose {entry_point.value}"
        try:
            kind = entry_point.load()
        except (Exception, SystemExit) as error:  # Importing runs the package's own code.
            cause = f"{type(error).__name__}: {last_line(error)}"
            raise InputError(f"{broken} cannot be imported ({cause}).") from error
        if not (isinstance(kind, type) and issubclass(kind, self.base)):
            raise InputError(f"{broken} is no subclass of {self.base.__name__}.")
        # A run stores its settings with this key, and has to find the class by it again.
        if getattr(kind.model_fields.get(self.key), "default", None) != name:
            raise InputError(f'{broken} lacks `{self.key}: Literal["{name}"] = "{name}"`.')
        unset = {variable for variable in self.base.__class_vars__ if not hasattr(kind, variable)}
        if missing := sorted(kind.__abstractmethods__) + sorted(unset):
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


def has_plugins() -> bool:
    """Says whether another package registers an objective, a source or a task."""
    return any(packages.keys() != {PROJECT} for packages in _all_registrations().values())


@cache
def _all_registrations() -> dict[tuple[str, str], dict[str, EntryPoint]]:
    """Returns the entry points by their group and name, and then by their package."""
    packages: dict[str, list[EntryPoint]] = {}
    for distribution in distributions():
        with suppress(TypeError, ValueError):  # A package with damaged metadata registers nothing.
            # Only a package with such entry points is worth the time that reading its name takes.
            if "[keblm_ray." in (distribution.read_text("entry_points.txt") or ""):
                packages.setdefault(distribution.name, list(distribution.entry_points))
    if in_checkout := _entry_points_of_checkout():
        packages[PROJECT] = in_checkout
    registrations: dict[tuple[str, str], dict[str, EntryPoint]] = {}
    for package, entry_points in packages.items():
        for point in entry_points:
            registrations.setdefault((point.group, point.name), {})[package] = point
    return registrations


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
