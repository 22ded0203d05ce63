"""Knowledge-enhanced biomedical encoders from one recipe, on Ray and DeepSpeed.

The names in `__all__` are the public interface, and `keblm_ray.extend` has those for plugins. Each
is imported when it is first used, so `load` never imports Ray or DeepSpeed, and `keblm --help` not
even torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from keblm_ray.api.functions import compare, evaluate, finetune, run
    from keblm_ray.api.summaries import Comparison, FineTuning, Run, Scores
    from keblm_ray.errors import InputError, StageError
    from keblm_ray.inference.model import Explanation, LinkedSpan, Model, Span, load
    from keblm_ray.inference.results import Label
    from keblm_ray.linking.candidate import Candidate, Link

__all__ = ["Candidate", "Comparison", "Explanation", "FineTuning", "InputError", "Label", "Link"]
__all__ += ["LinkedSpan", "Model", "Run", "Scores", "Span", "StageError"]
__all__ += ["compare", "evaluate", "finetune", "load", "run"]

_HOMES = {
    "api.functions": ("compare", "evaluate", "finetune", "run"),
    "api.summaries": ("Comparison", "FineTuning", "Run", "Scores"),
    "errors": ("InputError", "StageError"),
    "inference.model": ("Explanation", "LinkedSpan", "Model", "Span", "load"),
    "inference.results": ("Label",),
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
