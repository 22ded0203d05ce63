from keblm_ray.sources.reading.records import TABLE_SUFFIXES as TABLES  # noqa: F401  # forward
from keblm_ray.sources.reading.records import TABLE_NAMES as TABLE_NAMES  # noqa: F401  # forward
from keblm_ray.sources.reading.records import Records as Records  # noqa: F401  # forward
from keblm_ray.sources.reading.records import filtered_rows as items_of  # noqa: F401  # forward
from keblm_ray.sources.reading.records import open_records as open_records  # noqa: F401  # forward
from keblm_ray.sources.reading.records import column_positions as positions_in  # noqa: F401  # forward
