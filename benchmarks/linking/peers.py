"""Runs another linker as its manual shows, in an environment that lacks keblm_ray.

`peers.py NAME FILE` reads a job from the file, and overwrites it with the result.
"""

import json
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

Names = list[tuple[str, str]]
Link = Callable[[list[str]], Sequence[str | None]]
Index = Callable[[Names], Link]
"""Each function below imports and loads a linker, which is not timed, and returns an `Index`."""


def tf_idf(model: str) -> Index:
    from sklearn.feature_extraction.text import TfidfVectorizer

    def index(names: Names) -> Link:
        vectorizer = TfidfVectorizer(analyzer="char_wb", ngram_range=(3, 3))
        matrix = vectorizer.fit_transform([name for _, name in names]).T.tocsr()

        def link(mentions: list[str]) -> list[str]:
            scores = (vectorizer.transform(mentions) @ matrix).toarray()
            return [names[row][0] for row in scores.argmax(1)]

        return link

    return index


def scispacy(model: str) -> Index:
    from scispacy.linking import EntityLinker
    from scispacy.linking_utils import Entity, KnowledgeBase

    def index(names: Names) -> Link:
        aliases = defaultdict(list)
        for id, name in names:
            aliases[id].append(name)
        entities = [Entity(id, texts[0], texts[1:]) for id, texts in aliases.items()]
        linker = EntityLinker.from_kb(KnowledgeBase(entities))

        def link(mentions: list[str]) -> list[str | None]:
            found = linker.candidate_generator(mentions, linker.k)
            best = (
                max(candidates, key=lambda entry: max(entry.similarities), default=None)
                for candidates in found
            )
            return [candidate.concept_id if candidate else None for candidate in best]

        return link

    return index


def sentence_transformers(
    model: str, precision: str = "fp32", batch_size: int = 32, device: str = "cpu"
) -> Index:
    from sentence_transformers import SentenceTransformer, util

    encoder = (
        _quantized(model) if precision == "int8" else SentenceTransformer(model, device=device)
    )
    if precision == "bf16":
        encoder.bfloat16()
    encode = partial(encoder.encode, convert_to_tensor=True, batch_size=batch_size)

    def index(names: Names) -> Link:
        id_of = {name: id for id, name in reversed(names)}
        ids, vectors = list(id_of.values()), encode(list(id_of))
        vectors[-1, -1].item()  # It waits for a GPU.

        def link(mentions: list[str]) -> list[str]:
            found = util.semantic_search(encode(mentions), vectors, top_k=5)
            return [ids[hits[0]["corpus_id"]] for hits in found]

        return link

    return index


def _quantized(model: str) -> Any:
    """Returns the encoder on ONNX Runtime, in int8 for this CPU."""
    import onnxruntime
    import torch
    from sentence_transformers import SentenceTransformer, export_dynamic_quantized_onnx_model

    load = partial(SentenceTransformer, backend="onnx", device="cpu")
    kind = "avx512_vnni" if torch.cpu.get_capabilities().get("avx512_vnni") else "avx2"
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    with TemporaryDirectory() as folder:
        SentenceTransformer(model, device="cpu").save(folder)
        export_dynamic_quantized_onnx_model(load(folder), kind, folder, file_suffix="int8")
        return load(
            folder, model_kwargs={"file_name": "onnx/model_int8.onnx", "session_options": options}
        )


def main(name: str, file: Path) -> None:
    job = json.loads(file.read_text())
    index = globals()[name.removesuffix("-onnx").replace("-", "_")](
        job["model"], **job.get("options", {})
    )
    start = time.perf_counter()
    link = index(job["names"])
    indexed = time.perf_counter()
    ids = link(job["mentions"])
    seconds = {"index_seconds": indexed - start, "link_seconds": time.perf_counter() - indexed}
    file.write_text(json.dumps({"ids": ids, **seconds}))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
