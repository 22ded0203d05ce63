"""Which stored rows are an input's: those of its content, as it is now."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Self

from keblm_ray.errors import InputError
from keblm_ray.sources.base import Input, Sink, Source
from keblm_ray.sources.tally import Tally
from keblm_ray.store import Location, Record, best_effort, fingerprint

SKIPPED = "skipped.json"


class SkippedInput(Record):
    """Marks the folder of an input that could not be read."""

    changed: list[int]
    """When each of its files had last been changed."""


class ReadInput(Record):
    """What parsing saw of an input's gzip files, whose signatures cover only their last members."""

    changed: list[int]
    digests: list[str]


@dataclass(frozen=True)
class PlannedInput:
    files: Input
    signatures: list[str]
    folder: Location
    """That of its raw rows."""

    @classmethod
    def of(cls, files: Input, settings: object, parsed: Location, may_skip: bool) -> Self:
        signatures = [file.signature() for file in files]
        name = fingerprint(settings, *signatures)
        skipped = may_skip and SkippedInput.find_whole(parsed / name / SKIPPED)
        # A download that mends a file may leave its signature as it was.
        if skipped and skipped.changed != _changed(files):
            name = fingerprint(name, _changed(files))
        elif digests := _other_digests(files, _read_record(parsed / name)):
            name = fingerprint(name, digests)
        return cls(files, signatures, parsed / name)

    def parse(self, source: Source, sink: Sink) -> Tally:
        """Refuses other content than was planned, which would be stored under the wrong name."""
        changed, seen = _changed(self.files), dict[str, str]()
        if [file.signature() for file in self.files] != self.signatures:
            raise self._change()
        noting = (replace(x, on_digest=partial(seen.__setitem__, str(x))) for x in self.files)
        tally = source.stream(tuple(noting), sink)
        if _changed(self.files) != changed:
            raise self._change()
        if tally.skipped:
            SkippedInput(changed=changed).write(self.folder / SKIPPED)
        elif gzips := _long_gzips(self.files):
            digests = [seen.get(str(file)) or file.location.digest() for file in gzips]
            ReadInput(changed=_changed(gzips), digests=digests).write(_read_record(self.folder))
        return tally

    def _change(self) -> InputError:
        names = " or ".join(map(str, self.files))
        return InputError(f"{names} has changed since the command began. Run it again.")


def _read_record(raw_rows: Location) -> Location:
    """Outside `parsed/`, which users may empty: the names of the tables depend on it."""
    return raw_rows.parent.parent / f"gzip-digests/{raw_rows.name}.json"


def _other_digests(files: Input, record: Location) -> list[str] | None:
    """The gzip files' digests, if they are not those that were parsed."""
    gzips = _long_gzips(files)
    read = ReadInput.find_whole(record) if gzips else None
    if not read or read.changed == (changed := _changed(gzips)):
        return None
    digests = [file.location.digest() for file in gzips]
    if digests != read.digests:
        return digests
    # They were only copied or touched, and need not be hashed again.
    best_effort(partial(ReadInput(changed=changed, digests=digests).write, record))
    return None


def _long_gzips(files: Input) -> Input:
    return tuple(file for file in files if file.is_long_gzip)


def _changed(files: Input) -> list[int]:
    return [file.location.stamp()[1] for file in files]
