"""Turns a program's recipe or task, which may be a dict and hold tables, into a file's keys.

The keys name a file in place of each table. It is written once its folder is known.
"""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from keblm_ray.config.settings import Context, GivenKeys, read_yaml, with_key
from keblm_ray.errors import GIVEN, InputError, blaming, without_secrets
from keblm_ray.inference.model import Pathname
from keblm_ray.sources.given_tables import (
    GivenTable,
    Keys,
    as_plain,
    has_table,
    is_table,
    source_table,
    table_columns,
)
from keblm_ray.sources.reading.locating import pinned
from keblm_ray.store import Location, fingerprint
from keblm_ray.store.addresses import Address, is_address
from keblm_ray.store.cache_files import discard_checksum, is_whole
from keblm_ray.store.permissions import GROUP_AND_OTHERS
from keblm_ray.tasks.grid import load_task

KeysOrFile = Pathname | Mapping[str, Any]
Overrides = Mapping[str, object] | None

SPLITS = ("train", "dev", "test")
TASK_COLUMNS = (
    *("mention", "concept_id", "sentence1", "sentence2", "label", "text1", "text2", "rating"),
    *("text", "spans", "sentence", "id", "doc_id"),
)
SHEET_COLUMNS = ("file", "type", "decision", "start", "end", "sentence_start")


@dataclass(frozen=True)
class _NamedTable:
    """Stands for a table's path, until the table has been stored."""

    name: str
    table: GivenTable


@dataclass(frozen=True)
class _NamedTask:
    """Stands for the path of a task's file, until that has been written."""

    keys: GivenKeys


def read_keys(given: KeysOrFile, overrides: Overrides, what: str) -> GivenKeys:
    """Reads a file's keys or takes a dict's, and applies the overrides. `what` names a dict."""
    if isinstance(given, Mapping):
        keys = GivenKeys(what, as_plain(given), Context())
    elif isinstance(given, str | os.PathLike):
        file = Location.of(os.fspath(given))
        keys = GivenKeys(file.name, read_yaml(file), Context.of(file))
    else:
        raise InputError(f"{what}: give a dict of its keys, or the path of a YAML file.")
    fields = keys.fields
    for key, value in (overrides or {}).items():
        fields = with_key(fields, key.split("."), as_plain(value), key)
    return replace(keys, fields=fields)


def recipe_with_tables(recipe: GivenKeys) -> GivenKeys:
    """Converts the tables of a recipe's sources, and of the tasks that it gives as dicts."""
    fields = dict(recipe.fields)
    if isinstance(sources := fields.get("sources"), dict):
        fields["sources"] = {
            name: _source(source, f"sources.{name}", name) for name, source in sources.items()
        }
    elif is_table(sources):
        raise InputError("sources: give each table a name, as in {'sources': {'names': table}}.")
    if isinstance(fields.get("evaluate"), dict | list):
        with blaming("evaluate"):
            fields["evaluate"] = named_tasks(fields["evaluate"], recipe.context)
    return replace(recipe, fields=fields)


def task_with_tables(task: GivenKeys, whole: bool = True) -> GivenKeys:
    """Converts the tables of a task's splits and dictionaries.

    A plugin's task may read any column, so a copy that goes with the call has the `whole` table.
    """
    fields = _with_dictionary(task.fields, "")
    for name in SPLITS:
        split = fields.get(name)
        if has_table(split):
            split = split if isinstance(split, dict) else {"path": split}
            with blaming(name):
                table = _split_table(split["path"], fields, whole)
            fields[name] = split = split | {"path": _NamedTable(name, table)}
            if fields.get("task") == "pairs":  # Only this task does not tell a format by itself.
                fields.setdefault("format", "table")
            elif fields.get("format") not in (None, "table", "spans", "cometa"):
                problem = f"{name} is a table, and no file of {fields['format']}"
                raise InputError(f"format: {problem}. Leave out this key.")
        if isinstance(split, dict):
            fields[name] = _with_dictionary(split, f"{name}.")
    return replace(task, fields=fields)


def named_tasks(tasks: object, context: Context) -> list[object]:
    """Takes one task, a list of them, or a dict of them by name. A path stays a path."""
    tasks = as_plain(tasks)
    if isinstance(tasks, dict) and "task" not in tasks:
        if not all(isinstance(task, dict) for task in tasks.values()):
            raise InputError("task: this key is required.")
        named = list(tasks.items())
    else:
        named, uses = [], Counter[str]()
        for task in tasks if isinstance(tasks, list) else [tasks]:
            uses[kind := str(task.get("task")) if isinstance(task, dict) else ""] += 1
            named.append((f"{kind}-{uses[kind]}".removesuffix("-1"), task))
    return [
        _NamedTask(task_with_tables(GivenKeys(_file_name(name), task, context), whole=False))
        if isinstance(task, dict)
        else task
        for name, task in named
    ]


def identity(keys: GivenKeys) -> str:
    """Returns a short hash of the keys, and of the content of their tables."""

    def describe(value: object) -> object:
        if isinstance(value, _NamedTask):
            return [value.keys.name, identity(value.keys)]
        if isinstance(value, str) and is_address(value):  # Signed anew, it is the same run.
            address = Address.of(value)  # Without a file's name, the query says which is meant.
            return without_secrets(value) if address.name else address.without_login
        return value.table.digest if isinstance(value, _NamedTable) else repr(value)

    return fingerprint(_map_values(keys.fields, describe), _relative(keys.context.base))[:8]


class Copies:
    """Writes the tables and the tasks that some keys hold below one folder."""

    def __init__(self, folder: Location, prepare: Callable[[], None] = lambda: None) -> None:
        """`prepare` is called before each file is written."""
        # Nobody else could read the tables in memory. Whatever is made from a copy is as private.
        self._folder = replace(folder, umask=GROUP_AND_OTHERS)
        self._prepare, self._new = prepare, list[Location]()

    def stored(self, keys: GivenKeys) -> GivenKeys:
        return replace(keys, fields=self.with_paths(keys.fields))

    def with_paths(self, values: Any) -> Any:
        return _map_values(values, self._path)

    @contextmanager
    def discarding_on_failure(self) -> Iterator[None]:
        """Leaves no text behind if the keys are refused, just as a file would leave none."""
        try:
            yield
        except BaseException:
            for file in self._new:
                file.discard()
                discard_checksum(file)
            raise

    def _path(self, value: object) -> object:
        if isinstance(value, _NamedTable):
            return self._write(value.table.file(self._folder, value.name), value.table.write)
        if not isinstance(value, _NamedTask):
            return value
        with blaming(value.keys.name):
            # Its paths become absolute, since they would otherwise start at the file's folder.
            task = pinned(load_task(self.stored(value.keys))).model_dump(exclude_unset=True)
        content = yaml.safe_dump(task, sort_keys=False, allow_unicode=True).encode()
        file = self._folder / f"{GIVEN}/{fingerprint(task)}/{value.keys.name}.yaml"
        return self._write(file, lambda file: file.write_bytes(content))

    def _write(self, file: Location, write: Callable[[Location], None]) -> str:
        if not is_whole(file):  # A task's file has no checksum, and so is always written.
            self._prepare()
            self._new += [] if file.exists() else [file]
            write(file)
        return file.uri


def _relative(folder: Path) -> str:
    """Starts at the working folder, so that a project may be moved with its runs."""
    return os.path.relpath(folder)


def _source(source: object, key: str, name: str, is_dictionary: bool = False) -> object:
    if not has_table(source):
        return source
    with blaming(key):
        table, keys = source_table(source, is_dictionary)
    return keys | {"path": _NamedTable(_file_name(name), table)}


def _with_dictionary(keys: Keys, above: str) -> Keys:
    if "dictionary" not in keys:
        return dict(keys)
    source = _source(keys["dictionary"], f"{above}dictionary", "dictionary", is_dictionary=True)
    return keys | {"dictionary": source}


def _split_table(table: object, task: Keys, whole: bool) -> GivenTable:
    columns = table_columns(table, task)
    titles = {title.lower() for title, _ in columns}
    if task.get("task") in ("tagging", "annotation") and not titles & {"sentence", "spans"}:
        raise InputError(
            "the table needs the columns text and spans, or else text, sentence and concept_id, as "
            "annotate(...).to_frame(with_text=True) has them."
        )
    usual = TASK_COLUMNS + (SHEET_COLUMNS if "sentence" in titles else ())
    if "mention" in titles:  # The notes that the mentions are from may stand beside them.
        usual = tuple(title for title in usual if title not in ("text", "spans", "sentence"))
    return GivenTable.of(columns, usual, task, whole)


def _file_name(name: str) -> str:
    return "".join(letter if letter.isalnum() or letter in "_-" else "_" for letter in name)[:64]


def _map_values(value: Any, change: Callable[[object], object]) -> Any:
    if isinstance(value, dict):
        return {key: _map_values(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_values(item, change) for item in value]
    return change(value)
