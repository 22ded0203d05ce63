from keblm_ray.sources.reading.files import InputFile as InputFile  # noqa: F401  # forward
from keblm_ray.sources.reading.files import MAX_LINE as MAX_LINE  # noqa: F401  # forward
from keblm_ray.sources.reading.files import open_archive as open_archive  # noqa: F401  # forward
