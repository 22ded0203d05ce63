"""Exports what a package needs to add an objective, a source or a task (docs/extending.md).

These names stay from one release to the next, while the modules that they come from may move.
"""

from keblm_ray.config.settings import Name
from keblm_ray.config.training import Count, Length
from keblm_ray.errors import InputError
from keblm_ray.model.batch import Batch, Forward
from keblm_ray.model.encoder import Encoder
from keblm_ray.model.tokenizer import Tokenizer
from keblm_ray.objectives.base import Examples, Objective, Partition
from keblm_ray.objectives.losses import ClassificationLoss, InfoNCELoss, Loss, MaskedLMLoss
from keblm_ray.objectives.texts import PAIRS, MaskedTextObjective, PairObjective, normalize_names
from keblm_ray.sources.base import Input, Source
from keblm_ray.sources.tables import PREFERRED, SYNONYM, RawRows, Tables
from keblm_ray.tasks.base import Task, TaskData, TrainableTask
from keblm_ray.tasks.examples import Example
from keblm_ray.tasks.formats import SplitFiles
from keblm_ray.tasks.pairs import Pairs
from keblm_ray.tasks.tagging import Tagging

__all__ = ["Batch", "Count", "Forward", "InputError", "Length", "Name", "Tables", "Tokenizer"]
__all__ += ["PAIRS", "Examples", "MaskedTextObjective", "Objective", "PairObjective", "Partition"]
__all__ += ["ClassificationLoss", "InfoNCELoss", "Loss", "MaskedLMLoss", "normalize_names"]
__all__ += ["PREFERRED", "SYNONYM", "Input", "RawRows", "Source"]
__all__ += ["Encoder", "Example", "Pairs", "SplitFiles", "Tagging"]
__all__ += ["Task", "TaskData", "TrainableTask"]
