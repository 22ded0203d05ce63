from keblm_ray.cli.finetuning import print_comparison  # noqa: F401  # forward
