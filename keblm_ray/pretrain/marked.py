"""Marks a few of a run's own documents with its model, so that a user sees what it has learnt.

They get a page of their own beside the report, which can then be shared without any user's text.
"""

import logging
from dataclasses import asdict
from functools import partial
from itertools import chain, islice

from keblm_ray.data.prepared_source import PreparedSource
from keblm_ray.data.shards import KEY, KeyRange
from keblm_ray.inference.model import load
from keblm_ray.pretrain.plan import Plan
from keblm_ray.pretrain.task_scores import for_models, run_near_models
from keblm_ray.report.documents import write_documents
from keblm_ray.runs.folder import Marked, RunFolder

log = logging.getLogger(__name__)

DOCUMENTS, CHARACTERS = 20, 5000
MOST_NAMES = 200_000
"""The names have to be embedded first, and more of them would keep a finished run waiting."""


def mark_documents(plan: Plan) -> None:
    """Writes the page, if the model finds mentions and the page is not yet this model's."""
    run, model = plan.run, plan.final.fingerprint
    if (marked := Marked.find_whole(run.marked)) and marked.model == model:
        return
    if marked:
        run.marked_page.delete()
        run.marked.delete()
    finders = [stage.name for stage in plan.stages if stage.objective.finds_mentions]
    sources = [plan.tables[name] for finder in finders for name in plan.recipe.sources_of(finder)]
    if not sources or not all(source.is_done for source in sources):
        return
    names = [source for source in sources if source.counts().rows.get("names")]
    # An ontology's comments are documents too, but not those that its user wants to see.
    corpora = [source for source in sources if source not in names] or sources
    documents = list(islice(chain.from_iterable(map(_some_documents, corpora)), DOCUMENTS))
    if sum(source.counts().rows["names"] for source in names) > MOST_NAMES:
        log.info(f"No document is marked now, as there are over {MOST_NAMES:,} names to embed.")
    elif documents:
        log.info(f"Marking {len(documents)} of the corpus's documents.")
        dictionaries = [for_models(plan, source.source).model_dump() for source in names]
        job = partial(_mark, run, model, dictionaries)
        run_near_models(plan, {"the marking of documents": job}, documents)


def _some_documents(source: PreparedSource) -> list[dict[str, str]]:
    """Returns those with the lowest hashes of their ids, which are a fair sample."""
    if not ((shards := source.shards().get("documents")) and shards.rows):
        return []
    rows = shards.read(KeyRange.partitions(shards.size)[0]).sort_by(KEY)[:DOCUMENTS]
    return [{"id": row["doc_id"], "text": row["text"][:CHARACTERS]} for row in rows.to_pylist()]


def _mark(
    run: RunFolder,
    fingerprint: str,
    dictionaries: list[dict[str, object]],
    documents: list[dict[str, str]],
    device: str | None,
) -> None:
    model, texts = load(run.model.uri, device=device), [document["text"] for document in documents]
    found = model.annotate(texts, dictionary=dictionaries)
    records = [
        document | {"spans": list(map(asdict, spans))}
        for document, spans in zip(documents, found, strict=True)
    ]
    with run.marked_page.writing() as stream:
        write_documents(records, stream, run.root.name)
    Marked(model=fingerprint, documents=len(texts), spans=sum(map(len, found))).write(run.marked)
