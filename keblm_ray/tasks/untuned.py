from keblm_ray.tasks.evaluator import Evaluator as UntunedTask  # noqa: F401  # forward
from keblm_ray.tasks.evaluator import held_out_names  # noqa: F401  # forward
from keblm_ray.tasks.grid import load_evaluators as read_untuned  # noqa: F401  # forward
from keblm_ray.tasks.grid import load_task as load_untuned  # noqa: F401  # forward
