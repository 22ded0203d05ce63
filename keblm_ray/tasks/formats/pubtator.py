from keblm_ray.tasks.formats.documents import read_pubtator as read_documents  # noqa: F401  # forward
from keblm_ray.tasks.formats.documents import read_pubtator_file as read_file  # noqa: F401  # forward
