from keblm_ray.runs.stage import (
    ScoreChange,  # noqa: F401  # forward
    is_loss,  # noqa: F401  # forward
    meaning,  # noqa: F401  # forward
    score_changes,  # noqa: F401  # forward
    show,  # noqa: F401  # forward
)
