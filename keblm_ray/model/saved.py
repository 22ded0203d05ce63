from keblm_ray.model.loader import SavedModel  # noqa: F401  # forward

open_model = SavedModel.from_pretrained  # forward
plain_model = SavedModel.from_backbone  # forward
