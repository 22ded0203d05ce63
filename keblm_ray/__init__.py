"""Knowledge-enhanced biomedical encoders from one recipe, on Ray and DeepSpeed.

The names in `__all__` are the whole public interface. Each is imported when it is first used, so
`load` never imports Ray or DeepSpeed, and `keblm --help` not even torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from keblm_ray.cli.api import Run, run
    from keblm_ray.errors import InputError, StageError
    from keblm_ray.inference.answers import Explanation, Label, LinkedSpan, Span
    from keblm_ray.inference.model import Model, load
    from keblm_ray.linking.candidate import Candidate, Link

__all__ = ["Candidate", "Explanation", "InputError", "Label", "Link", "LinkedSpan", "Model"]
__all__ += ["Run", "Span", "StageError", "load", "run"]

_HOMES = {
    "cli.api": ("Run", "run"),
    "errors": ("InputError", "StageError"),
    "inference.answers": ("Span", "LinkedSpan", "Explanation", "Label"),
    "inference.model": ("Model", "load"),
    "linking.candidate": ("Candidate", "Link"),
}

if not TYPE_CHECKING:  # A type checker would take it to allow any name.

    def __getattr__(name: str) -> object:
        for module, names in _HOMES.items():
            if name in names:
                return getattr(import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
