"""Kinds of knowledge. Each has one file, with its examples, head, loss and held-out metric.

These modules import torch but not transformers, because Ray Data's tasks import them too.
"""

import pkgutil
from importlib import import_module
from inspect import get_annotations

from keblm_ray.objectives.base import Method, Objective


def adapter_objectives(method: Method) -> dict[str, type[Objective]]:
    """The classes here that declare an `objective` key, by its value. No list needs updating."""
    found: dict[str, type[Objective]] = {}
    for module in pkgutil.iter_modules(__path__):
        for value in vars(import_module(f"{__name__}.{module.name}")).values():
            is_objective = isinstance(value, type) and issubclass(value, Objective)
            if is_objective and "objective" in get_annotations(value):
                name = value.model_fields["objective"].default
                if name not in found or value.method == method:
                    found[name] = value
    return dict(sorted(found.items()))
