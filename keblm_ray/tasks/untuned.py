"""The tasks that any encoder can answer as it is, with no head and no fine-tuning."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePosixPath

import numpy as np

from keblm_ray.config.parsing import override, read_yaml, validate
from keblm_ray.config.settings import Context
from keblm_ray.errors import InputError
from keblm_ray.model.backbone import Pooling
from keblm_ray.model.encoder import Encoder
from keblm_ray.store import Location, fingerprint
from keblm_ray.tasks.grid import load_grid
from keblm_ray.tasks.labelled import Answer, Corpus, Floats
from keblm_ray.tasks.linking import Linking
from keblm_ray.tasks.linking_corpus import Mentions
from keblm_ray.tasks.similarity import Similarity


@dataclass(frozen=True)
class UntunedTask:
    """A task file that has been read, and the split that is scored."""

    name: str
    settings: Linking | Similarity
    corpus: Corpus
    split: str

    @property
    def main_metric(self) -> str:
        """The one that an encoder decides. Most of `top1` is equal names, which need none."""
        if isinstance(self.corpus, Mentions):
            has_unseen = any(each.is_unseen for each in self.corpus.splits[self.split])
            return "unseen_top1" if has_unseen else "top1"
        return "spearman"

    @cached_property
    def fingerprint(self) -> str:
        """Of all that its answers depend on, but for the model."""
        keys = {"task", "max_length", "pooling", "strip_punctuation", "ngram_weight"}
        data = self.corpus.final_fingerprint(), self.corpus.content(self.split)
        return fingerprint(self.settings.model_dump(include=keys), self.split, data)

    @cached_property
    def words(self) -> int:
        """How many a model has to read to answer."""
        if isinstance(self.settings, Similarity):
            texts = self.settings.texts(self.corpus, self.split)
        else:
            assert isinstance(self.corpus, Mentions)
            texts = self.corpus.dictionaries[self.split].names["text"].to_pylist()
            texts += [each.text for each in self.corpus.splits[self.split]]
        return sum(len(text.split()) for text in set(texts))

    def answers(self, encoder: Encoder | None, pooling: Pooling) -> list[Answer]:
        """Without an encoder, TF-IDF's. `pooling` is the model's, and the task's overrules it."""
        settings = self.settings.model_copy(update={"pooling": self.settings.pooling or pooling})
        return settings.predict(encoder, self.corpus, self.split)  # type: ignore[arg-type]

    def counts(self, answers: Sequence[Answer]) -> Floats:
        return self.settings.counts(self.corpus, self.split, answers)

    def score(self, counts: Floats, metric: str) -> float:
        """counts: [examples, numbers], or with a first axis of seeds, over which it is a mean."""
        return float(np.mean(self.settings.measure(counts.sum(-2))[metric]))

    def knowing(self, names: set[str]) -> "UntunedTask":
        """For a model that has been trained on these names, which are then not unseen."""
        if not isinstance(self.corpus, Mentions):
            return self
        return UntunedTask(self.name, self.settings, self.corpus.knowing(names), self.split)


def held_out_names(tasks: Sequence[UntunedTask]) -> set[str]:
    """The mentions of dev and test that their dictionaries lack, as `plain` spells them."""
    corpora = (task.corpus for task in tasks if isinstance(task.corpus, Mentions))
    return {name for corpus in corpora for name in corpus.held_out_names()}


def read_untuned(paths: Sequence[str], split: str) -> list[UntunedTask]:
    """Each path is a task file, or a folder of them."""
    tasks: dict[str, UntunedTask] = {}
    for file in (file for path in paths for file in _task_files(Location.of(path))):
        name = PurePosixPath(file.name).stem
        try:
            if name in tasks:
                raise InputError(f"another task is also called {name}. Rename one of the files.")
            settings = load_untuned(file)
            corpus = settings.read()
            if split not in corpus.splits:
                advice = "Give it dev, or dev_share." if split == "dev" else ""
                raise InputError(f"it has no {split} split. {advice}".strip())
        except InputError as error:
            raise InputError(f"{file}: {str(error).removeprefix(f'{file} ')}") from None
        tasks[name] = UntunedTask(name, settings, corpus, split)
    return list(tasks.values())


def load_untuned(file: Location, overrides: Sequence[str] = ()) -> Linking | Similarity:
    fields = override(read_yaml(file), overrides)
    if fields.get("task") == "similarity":
        similarity = validate(Similarity, fields, Context.of(file))
        if not (similarity.dev or similarity.test):
            raise InputError(f"{file} names none of the splits: dev, test.")
        return similarity
    grid = load_grid(file, overrides)
    if not isinstance(grid.task, Linking):
        raise InputError(
            f"task: {grid.task.task} needs fine-tuning. Only linking and similarity need none."
        )
    if undecided := [key for key in grid.keys if key in grid.task.answer_keys]:
        raise InputError(f"{undecided[0]}: without fine-tuning it takes one value, not a list.")
    return grid.task


def _task_files(path: Location) -> list[Location]:
    if path.is_file() or not path.exists():
        return [path]
    names = (name for name in path.files() if "/" not in name and not name.startswith("."))
    files = [path / name for name in sorted(names) if name.lower().endswith((".yaml", ".yml"))]
    if not files:
        raise InputError(f"{path} holds no task file, whose name would end in .yaml.")
    return files
