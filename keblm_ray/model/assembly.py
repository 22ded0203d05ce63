from keblm_ray.model.loader import build_model as assemble  # noqa: F401  # forward


def assemble_saved(saved, head, device):  # transitional
    return saved.load(head, device, for_training=True)
