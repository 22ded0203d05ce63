"""Declares Typer's parameters, each with the word that stands for its value in the help."""

from typing import TYPE_CHECKING, Any

import typer

if TYPE_CHECKING:
    from keblm_ray.store import Location

Words = list[str] | None
"""A parameter of this type may be repeated."""


def argument(metavar: str, help: str | None = None) -> Any:
    return typer.Argument(metavar=metavar, help=help)


def option(metavar: str, help: str, *flags: str, **limits: Any) -> Any:
    return typer.Option(*flags, metavar=metavar, help=help, **limits)


def location(path_or_uri: str) -> "Location":
    from keblm_ray.store import Location

    return Location.of(path_or_uri)
