from keblm_ray.sources.reading.sheets import MAX_WORKBOOK_CELL as MAX_CELL  # noqa: F401  # forward
from keblm_ray.sources.reading.sheets import MAX_WORKBOOK_ROWS as MAX_ROWS  # noqa: F401  # forward
from keblm_ray.sources.reading.sheets import TypedCell as Typed  # noqa: F401  # forward
from keblm_ray.sources.reading.sheets import write_workbook as write_workbook  # noqa: F401  # forward
