from keblm_ray.pretrain.task_scores import score_tasks as evaluate  # noqa: F401  # forward
from keblm_ray.pretrain.task_scores import tasks_during_training as tasks_on_the_way  # noqa: F401  # forward
