from keblm_ray.tasks.base import SCORED  # noqa: F401  # forward
from keblm_ray.tasks.base import Prediction as Answer  # noqa: F401  # forward
from keblm_ray.tasks.base import TaskData as Corpus  # noqa: F401  # forward
