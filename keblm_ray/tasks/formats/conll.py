from keblm_ray.tasks.formats.passages import read_conll as read_sentences  # noqa: F401  # forward
