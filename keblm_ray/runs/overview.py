"""`overview.json`: what a run is made of, for a reader who has neither its sources nor Ray."""

from pydantic import BaseModel, Field

from keblm_ray.store import Record


class SourceOverview(BaseModel):
    format: str
    file: str
    """The last part of its path."""
    files: int
    records: int
    rows: dict[str, int]
    """By table."""
    dropped: dict[str, int]
    """By reason."""
    suspicious: list[str] = Field([])
    """The reasons that sound sources, read with the right keys, would not give."""
    doubts: dict[str, int] = Field({})
    """Entries that were kept, though they may be misread."""
    skipped_files: int


class ExamplesOverview(BaseModel):
    sources: list[str]
    train: int
    held_out: int
    dropped: dict[str, int]
    suspicious: list[str] = Field([])


class Overview(Record):
    backbone: str
    stages: dict[str, str]
    """Each one's fingerprint, in order. The last makes the model."""
    sources: dict[str, SourceOverview] = Field({})
    """Those that are prepared."""
    examples: dict[str, ExamplesOverview] = Field({})
    tasks: list[str] = Field([])
