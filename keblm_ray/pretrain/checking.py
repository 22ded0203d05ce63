from keblm_ray.pretrain.dry_run import check  # noqa: F401  # forward
