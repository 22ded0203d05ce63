"""Installs another annotator, keeps it running on one vocabulary, and chooses its settings."""

import json
import os
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.annotators.peers import Job, Settings
from benchmarks.linking.contenders import python_with
from keblm_ray.store import fingerprint
from keblm_ray.tasks.annotation import AnnotationData, Spans
from keblm_ray.tasks.evaluator import Evaluator

PACKAGES = {
    "gilda": ["gilda==1.6.1"],
    "medcat": ["medcat[spacy]==2.9.0", "pandas<3", "gensim"],
    "fasthpocr": ["FastHPOCR==0.1.4", "pronto"],
}
SPACY_MODEL = "spacy-model-en_core_web_md=3.8.0"
"""MedCAT's usual model is not on PyPI, so micromamba installs it from conda-forge."""
_MEDCAT: dict[str, list[Any]] = {
    "general.spell_check": [True, False],
    "general.show_nested_entities": [False, True],
    "components.ner.check_upper_case_names": [False, True],
    "components.ner.try_reverse_word_order": [False, True],
    "components.ner.min_name_len": [3, 2, 4],
    "components.ner.upper_case_limit_len": [4, 3, 5],
    "components.linking.similarity_threshold": [0.25, -1, 0.1, 0.4],
    "components.linking.always_calculate_similarity": [False, True],
}
CHOICES: dict[str, dict[str, list[Any]]] = {
    "medcat": _MEDCAT,
    "medcat-spacy": _MEDCAT,
    "gilda": {"min_score": [0, 0.5, 0.53, 0.55, 0.7]},
    "fasthpocr": {
        "longestMatch": [False, True],
        "allow3LetterAcronyms": [False, True],
        "allowDuplicateEntries": [False, True],
    },
}
"""Dev chooses among these values of each peer's settings. The first is the peer's default."""
ONE_THREAD = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"], "1")


class Result(NamedTuple):
    spans: list[Spans]
    seconds: float
    """This is CPU time, without loading the index."""


@dataclass(frozen=True)
class Peer:
    name: str
    folder: Path
    process: subprocess.Popen[str]

    def annotate(self, texts: Sequence[str], settings: Settings) -> Result:
        assert self.process.stdout is not None
        request = json.dumps({"settings": settings, "texts": texts})
        print(request, file=self.process.stdin, flush=True)
        if not (line := self.process.stdout.readline()):
            raise SystemExit(f"{self.name} has failed. See {self.folder / 'log'}.")
        answer = json.loads(line)
        return Result(list(map(_one_id_each, answer["spans"])), answer["seconds"])

    def predict(self, evaluator: Evaluator, settings: Settings) -> list[Spans]:
        """Returns the spans of a split, which are kept on disk."""
        texts = [example.text for example in evaluator.data.splits[evaluator.split]]
        if not (file := self.folder / f"{fingerprint(settings, texts)}.json").exists():
            file.write_text(json.dumps(self.annotate(texts, settings).spans))
        return json.loads(file.read_text())

    def best_settings(self, dev: Evaluator) -> Settings:
        """Changes one setting after another from the defaults, and keeps what raises dev's F1."""
        choices = CHOICES[self.name]
        best = {key: values[0] for key, values in choices.items()}
        for key, values in choices.items():
            tried = (best | {key: value} for value in values)
            best = max(tried, key=lambda settings: dev.score(self.predict(dev, settings))["f1"])
        return best


@contextmanager
def running(
    name: str, data: AnnotationData, environments: Path, corpus: Path, documents: int | None
) -> Iterator[Peer]:
    """Starts a peer on a task's vocabulary. Its index is built once, beside its environment."""
    package, dictionary = name.removesuffix("-spacy"), data.dictionary
    environment = environments / package
    lacks_model = package == "medcat" and not (environment / "conda").exists()
    if lacks_model and not shutil.which("micromamba"):
        raise SystemExit("MedCAT's spaCy model comes from conda-forge. Install micromamba for it.")
    python = python_with(PACKAGES[package], environment)
    if lacks_model:
        create = "micromamba", "create", "--quiet", "--yes", "--no-deps", "--channel", "conda-forge"
        subprocess.run([*create, "--prefix", environment / "conda", SPACY_MODEL], check=True)
    concepts = dictionary.concepts.take(dictionary.names["concept"]).to_pydict()
    rows = concepts["concept_id"], dictionary.names["name"].to_pylist(), concepts["label"]
    names = [(id, text, text == label) for id, text, label in zip(*rows, strict=True)]
    vectors = f"vectors-{fingerprint(corpus.read_text())}"
    training = [vectors, documents] if package == "medcat" else []
    folder = environment / "indexes" / f"{name}-{fingerprint(names, training)}"
    folder.mkdir(parents=True, exist_ok=True)
    ontology = data.sources["dev"].path
    job = Job(str(folder), names, ontology, str(corpus), documents, str(folder.parent / vectors))
    command = [str(python), "-P", str(Path(__file__).with_name("peers.py")), name]
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        (folder / "log").open("a") as log,
        subprocess.Popen(command, **pipes, stderr=log, env=os.environ | ONE_THREAD) as process,
    ):
        print(json.dumps(job._asdict()), file=process.stdin, flush=True)
        yield Peer(name, folder, process)


def _one_id_each(spans: list[tuple[int, int, str]]) -> Spans:
    """Keeps the first concept at each place, since a second could only cost the peer its hit."""
    first = {(start, end): id for start, end, id in reversed(spans)}
    return [{"start": start, "end": end, "concept_id": id} for (start, end), id in first.items()]
