"""Which of a task's mentions a model has met as names in pretraining. To find those is no feat."""

from collections.abc import Sequence

from keblm_ray.data.exclusion import ExcludedNames, is_among
from keblm_ray.data.prepared_source import stored_shards
from keblm_ray.data.shards import KeyRange
from keblm_ray.linking.mentions import plain
from keblm_ray.model.saved import SavedModel
from keblm_ray.runs.folder import RunFolder
from keblm_ray.store import Location


def known_names(saved: SavedModel, texts: set[str]) -> set[str] | None:
    """Those of `texts` that it has met. None if the model is not in its run's folder."""
    if not saved.folder:
        return None
    run = RunFolder(saved.folder.parent)
    folders = [run.tables / source.fingerprint for source in saved.manifest.sources.values()]
    if not folders or not all(folder.exists() for folder in folders):
        return None
    excluded = ExcludedNames.find(run.excluded_names(saved.manifest.fingerprint))
    return names_in(folders, texts - set(excluded.names if excluded else ()))


def names_in(tables: Sequence[Location], texts: set[str]) -> set[str]:
    """Those of `texts` that are a name in any of these sources' tables."""
    found = set[str]()
    for folder in tables if texts else ():
        shards = stored_shards(folder).get("names")
        if shards and shards.rows:
            for keys in KeyRange.partitions(shards.size):
                names = shards.read(keys)["name"]
                found.update(map(plain, names.filter(is_among(names, texts)).to_pylist()))
    return found
