"""What the workers really trained on, as `site/sitecustomize.py` wrote it down."""

import json
import zlib
from collections import Counter, defaultdict
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np


def example_ids(part):
    """An example is known by its tokens, as they reach the model."""
    ends = np.cumsum(part.batch.lengths)[:: -(len(part.batch.lengths) // part.examples)][::-1]
    examples = np.split(part.batch.ids.astype(np.int64), ends[:-1])
    return [zlib.crc32(example.tobytes()) for example in examples]


@dataclass(frozen=True)
class Attempt:
    lines: list[dict]

    @property
    def start(self):
        return self.lines[0]["step"]

    @property
    def began(self):
        return self.lines[0]["time"]

    @property
    def ended(self):
        return self.lines[-1]["time"]

    @property
    def workers(self):
        return self.lines[0]["workers"]

    @property
    def nodes(self):
        return {line["node"] for line in self.lines}


@dataclass(frozen=True)
class Ledger:
    folder: Path

    def attempts(self, stage):
        texts = [file.read_text().rpartition("\n")[0] for file in self.folder.glob("*.jsonl")]
        lines = [json.loads(line) for text in texts for line in text.splitlines()]
        attempts = defaultdict(list)
        for line in sorted(lines, key=lambda line: line["time"]):
            if line["stage"] == stage:
                attempts[line["attempt"]].append(line)
        return [Attempt(each) for each in attempts.values()]

    def history(self, stage):
        """Each attempt's first step and number of workers."""
        return [(attempt.start, attempt.workers) for attempt in self.attempts(stage)]

    def kept(self, stage):
        """The examples of each step, without the steps that a restart took back."""
        steps = defaultdict(Counter)
        for attempt in self.attempts(stage):
            steps = defaultdict(Counter, {n: ids for n, ids in steps.items() if n < attempt.start})
            for line in attempt.lines:
                steps[line["step"]].update(line["examples"])
        return dict(steps)

    def hold(self, stage, step):
        """Makes the stage's workers stand still before that step."""
        return Gate(self.folder / f"hold-{stage}-{step}")

    @contextmanager
    def making(self, stage, what):
        """Makes each step `slow`, or `fail`."""
        (flag := self.folder / f"{what}-{stage}").touch()
        yield
        flag.unlink()


class Gate:
    def __init__(self, file):
        self.file = file
        file.touch()

    def pids(self):
        return [int(each.suffix[1:]) for each in self.file.parent.glob(f"{self.file.name}.*")]

    def open(self):
        self.file.unlink()
