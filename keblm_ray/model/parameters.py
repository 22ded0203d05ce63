from keblm_ray.model.weights import (
    copy_weights,  # noqa: F401  # forward
    load_trained,  # noqa: F401  # forward
    load_weights,  # noqa: F401  # forward
    trainable,  # noqa: F401  # forward
)
