from keblm_ray.pretrain.supervisor import ScheduledStage as StageJob  # noqa: F401  # forward
from keblm_ray.pretrain.supervisor import describe_failures as failures  # noqa: F401  # forward
from keblm_ray.pretrain.supervisor import relocate_stages as stages_in  # noqa: F401  # forward
from keblm_ray.pretrain.supervisor import stage_statuses as statuses  # noqa: F401  # forward
