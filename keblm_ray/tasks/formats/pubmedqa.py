from keblm_ray.tasks.formats.records import read_pubmedqa as read_questions  # noqa: F401  # forward
