"""Runs another annotator as its manual shows, in an environment that lacks keblm_ray.

`peers.py NAME` reads a `Job` as its first line of JSON, and builds or loads its index. Each further
line has `settings` and `texts`, and is answered by a line with their `spans` and the CPU `seconds`.
"""

import gzip
import json
import random
import re
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import redirect_stdout
from functools import partial, reduce
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

Settings = dict[str, Any]
Annotate = Callable[[str], Iterable[tuple[int, int, str]]]
Configure = Callable[[Settings], Annotate]


class Job(NamedTuple):
    folder: str
    """The index is kept here."""
    names: list[tuple[str, str, bool]]
    """Each name has its concept's id before it, and after it whether it is the preferred one."""
    ontology: str
    """FastHPOCR reads the vocabulary's own file."""
    corpus: str
    training_documents: int | None
    """MedCAT trains on this many of the corpus's documents, or with None on all."""
    vectors: str
    """MedCAT's word vectors are kept in this file, since they serve every vocabulary."""


def gilda(job: Job) -> Configure:
    from gilda import Grounder, Term
    from gilda.ner import annotate
    from gilda.process import normalize

    grounder = Grounder(
        Term(normalize(name), name, "DB", id, name, "name" if is_preferred else "synonym", "DB")
        for id, name, is_preferred in job.names
        if normalize(name).strip()
    )
    # It would download these, and they know only its own vocabularies.
    grounder.gilda_disambiguators, grounder.adeft_disambiguators = {}, {}
    return lambda settings: (
        lambda text: [
            (found.start, found.end, found.matches[0].term.id)
            for found in annotate(text, grounder=grounder)
            if found.matches[0].score >= settings["min_score"]
        ]
    )


def medcat(job: Job, provider: str = "regex") -> Configure:
    from medcat.cat import CAT
    from medcat.cdb import CDB

    vocab, stored = _medcat_vocab(job), Path(job.folder, "cdb")
    if not stored.exists():
        scratch = Path(job.folder, "unfinished")
        scratch.mkdir(exist_ok=True)
        _trained_medcat(job, provider, vocab).save(str(scratch), overwrite=True)
        scratch.rename(stored)
    cdb = CDB.load(str(stored))
    cdb.config.general.nlp.modelname = _spacy_model()

    def configure(settings: Settings) -> Annotate:
        for key, value in settings.items():
            *sections, name = key.split(".")
            setattr(reduce(getattr, sections, cdb.config), name, value)
        cat = CAT(cdb, vocab)
        return lambda text: [
            (entity["start"], entity["end"], entity["cui"])
            for entity in cat.get_entities(text)["entities"].values()
        ]

    return configure


medcat_spacy = partial(medcat, provider="spacy")


def _spacy_model() -> str:
    """Returns the model's folder. Given only its name, MedCAT would download it."""
    [config] = Path(sys.prefix, "conda").glob("**/en_core_web_md-*/config.cfg")
    return str(config.parent)


def _trained_medcat(job: Job, provider: str, vocab: Any) -> Any:
    import numpy as np
    import pandas as pd
    from medcat.cat import CAT
    from medcat.config import Config
    from medcat.model_creation.cdb_maker import CDBMaker

    random.seed(0)
    np.random.seed(0)
    config = Config()
    config.general.nlp.provider, config.general.nlp.modelname = provider, _spacy_model()
    rows = [(id, name, "P" if is_preferred else "A") for id, name, is_preferred in job.names]
    cdb = CDBMaker(config).prepare_csvs(
        [pd.DataFrame(rows, columns=["cui", "name", "name_status"])]
    )
    # Only so can it read the whole corpus in minutes. Training needs no lemmas for its contexts.
    config.general.spell_check, config.general.nlp.faster_spacy_tokenization = False, True
    CAT(cdb, vocab).trainer.train_unsupervised(islice(_texts(job), job.training_documents))
    config.general.nlp.faster_spacy_tokenization = False
    return cdb


def _medcat_vocab(job: Job) -> Any:
    """Returns word2vec's vectors of the whole corpus, with the words' counts."""
    from gensim.models import KeyedVectors, Word2Vec
    from medcat.vocab import Vocab

    if not Path(job.vectors).exists():
        words = [[*map(sys.intern, re.findall(r"[^\W_]+", text.lower()))] for text in _texts(job)]
        vectors = Word2Vec(words, vector_size=300, min_count=3, workers=1, seed=0).wv
        vectors.save(f"{job.vectors}.part", separately=[])
        Path(f"{job.vectors}.part").replace(job.vectors)
    vectors, vocab = KeyedVectors.load(job.vectors), Vocab()
    for word in vectors.index_to_key:
        vocab.add_word(word, int(vectors.get_vecattr(word, "count")), vectors[word])
    vocab.init_cumsums()
    return vocab


def _texts(job: Job) -> Iterable[str]:
    with Path(job.corpus).open() as lines:
        yield from (json.loads(line)["text"] for line in lines)


def fasthpocr(job: Job) -> Configure:
    from FastHPOCR.HPOAnnotator import HPOAnnotator

    def configure(settings: Settings) -> Annotate:
        options = {key: value for key, value in settings.items() if key != "longestMatch"}
        folder = Path(job.folder, "-".join(f"{key}={value}" for key, value in options.items()))
        if not folder.exists():
            _fasthpocr_index(job, options).rename(folder)
        annotator = HPOAnnotator(str(folder / "hp.index"))
        return lambda text: [
            (found.startOffset, found.endOffset, found.hpoUri)
            for found in annotator.annotate(text, settings["longestMatch"])
        ]

    return configure


def _fasthpocr_index(job: Job, options: Settings) -> Path:
    from FastHPOCR.IndexHPO import IndexHPO

    scratch = Path(job.folder, "unfinished")
    scratch.mkdir(exist_ok=True)
    ontology = Path(job.folder, "hp.obo")
    ontology.write_bytes(gzip.decompress(Path(job.ontology).read_bytes()))
    indexer = IndexHPO(str(ontology), str(scratch), options)
    members: dict[str, list[str]] = defaultdict(list)

    def cluster_members(cluster: str, clusters: dict[str, str]) -> list[str]:
        """Returns what 0.1.4's own method does, which scans half a million words each time."""
        if not members:
            for word, its_cluster in clusters.items():
                members[its_cluster].append(word)
        return list(members.get(cluster, ()))

    indexer.crIndexKB.compileClusterList = cluster_members
    indexer.index()
    return scratch


def main(name: str) -> None:
    answers = sys.stdout
    with redirect_stdout(sys.stderr):
        configure = globals()[name.replace("-", "_")](Job(**json.loads(input())))
        for request in map(json.loads, sys.stdin):
            annotate, start = configure(request["settings"]), time.process_time()
            spans = list(map(annotate, request["texts"]))
            answer = {"spans": spans, "seconds": time.process_time() - start}
            print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
