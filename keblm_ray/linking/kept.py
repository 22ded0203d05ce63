from keblm_ray.linking.storage import SavedLinker as KeptLinker  # noqa: F401  # forward
from keblm_ray.linking.storage import discard_linker as discard_linker  # noqa: F401  # forward
from keblm_ray.linking.storage import LINKER_FOLDER as FOLDER  # noqa: F401  # forward
from keblm_ray.linking.storage import LINKER_FILES as ENTRIES  # noqa: F401  # forward
