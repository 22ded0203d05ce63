import itertools
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import keblm_ray
from keblm_ray.errors import InputError
from keblm_ray.evaluation.comparison import EvalModel
from keblm_ray.inference.mention_tags import TaggedText, tag_texts
from keblm_ray.inference.mentions import MatchedText, _is_new
from keblm_ray.inference.model import open_finder
from keblm_ray.linking.candidate import Candidate, Link
from keblm_ray.linking.matcher import Matcher
from keblm_ray.linking.segmentation import find_words
from keblm_ray.model.loader import SavedModel
from keblm_ray.pretrain.marked import mark_documents
from keblm_ray.pretrain.publish import publish_model
from keblm_ray.store import Location
from tests.notes import MENTIONS, WITH_SYNONYMS, write_notes
from tests.objectives.test_mentions import dictionary_of
from tests.project import Project
from tests.train.workers import train_to_the_end

TEXTS = [
    "The big renal is of 3. X has no sore eye.",
    "",
    "Is the\nenlarged kidney 7?\n\n- bent nose",
]


@pytest.fixture(scope="module")
def runs(tmp_path_factory, one_worker):
    """Gives a run that only finds mentions, and one that has the same adapter and synonyms too."""
    alone = Project.create(tmp_path_factory.mktemp("mentions"))
    write_notes(alone.folder)
    plan = alone.prepared(*MENTIONS)
    train_to_the_end(plan.final, 150)
    publish_model(plan)
    plan.run.model.copy_to(plan.run.root.parent / "alone")
    plan = alone.prepared(*WITH_SYNONYMS)
    for stage in plan.stages:
        if not stage.is_done:
            train_to_the_end(stage, 2)
    publish_model(plan)
    return alone.folder, plan


def test_the_probability_of_a_span_is_that_of_all_taggings_that_have_it():
    rng = np.random.default_rng(0)
    for _ in range(20):
        tags, words = rng.dirichlet([1, 1, 1], 5), [(2 * n, 2 * n + 1) for n in range(5)]
        expected = {}
        for tagging in itertools.product(range(3), repeat=5):
            for first in np.flatnonzero(np.array(tagging) == 1):
                stop = first + 1
                while stop not in (3, 5) and tagging[stop] == 2:  # A sentence ends at 3.
                    stop += 1
                place = words[first][0], words[stop - 1][1]
                expected[place] = expected.get(place, 0) + tags[range(5), tagging].prod()
        likely = {place: p for place, p in expected.items() if p > 0.05}
        assert dict(TaggedText(words, tags, [3, 5]).spans(0.05)) == pytest.approx(likely)


def mentions_of(text, marked, links, nested=False):
    """Has a sure tagger mark the phrases, and a sure linker give them these concepts."""
    matcher = Matcher(dictionary_of(["cancer", "Breast Cancer", "HFE", "strain", "aspirin"]))
    words = find_words(text)
    tags = np.tile([0.998, 0.001, 0.001], (len(words), 1))
    for phrase in marked:
        start = text.index(phrase)
        inside = [n for n, (at, _) in enumerate(words) if start <= at < start + len(phrase)]
        tags[inside[0]], tags[inside[1:]] = [0.001, 0.998, 0.001], [0.001, 0.001, 0.998]
    document = MatchedText(text, matcher.meanings(text), TaggedText(words, tags, [len(words)]))

    def link(start, end):
        id, confidence = links[text[start:end]]
        best = Candidate(concept_id=id, name=id, score=0.5 + confidence / 2)
        return Link(candidates=[best], confidence=confidence, decision="review")

    proposals = [document.proposal(place, link(*place)) for place in document.spans]
    found = document.changed([*proposals, *document.acronyms()], nested)
    return [(text[start:end], meaning.concept_id) for start, end, meaning in found]


def test_a_sure_span_is_added_with_its_short_form_unless_it_has_no_likely_concept():
    text = "Renal injury (RI) and toxic shock. RI recurred."
    links = {"Renal injury": ("K", 0.8), "toxic shock": ("T", 0.001)}
    assert mentions_of(text, links, links) == [("Renal injury", "K"), ("RI", "K"), ("RI", "K")]


def test_a_match_grows_and_is_never_cut():
    text, links = "Hereditary breast cancer is rare.", {"Hereditary breast cancer": ("H", 0.9)}
    assert mentions_of(text, links, links) == [("Hereditary breast cancer", "H")]
    assert ("breast cancer", "C1") in mentions_of(text, links, links, nested=True)
    assert mentions_of(text, ["Hereditary breast"], {}) == [("breast cancer", "C1")]


def test_a_span_never_swallows_its_denial_or_takes_a_name_that_the_matcher_refused():
    links = {"Denies cancer": ("C0", 0.9)}
    assert mentions_of("Denies cancer today.", links, links) == [("cancer", "C0")]
    title = Candidate(concept_id="M", name="MS", score=1.0)
    assert not _is_new(Link(candidates=[title], confidence=0.4, decision="review"))


def test_the_tagger_overrules_only_acronyms_that_the_text_does_not_define():
    assert mentions_of("The HFE gene, and breast cancer.", [], {}) == [("breast cancer", "C1")]
    assert mentions_of("She has HFE.", ["HFE"], {}) == [("HFE", "C2")]
    assert mentions_of("Breast cancer (BC) is rare.", [], {})[1] == ("BC", "C1")


def test_it_learns_a_wording_that_neither_vocabulary_nor_corpus_has(runs):
    folder, plan = runs
    model = keblm_ray.load(folder / "runs/alone")
    with torch.no_grad():
        [tagged] = tag_texts(TEXTS[:1], model._network.mention_encoder)
    spans = {TEXTS[0][slice(*place)]: probability for place, probability in tagged.spans(0.001)}
    assert spans["sore eye"] > 0.5
    assert spans["big renal"] > 2 * max(spans.get(part, 0) for part in ("big", "renal"))
    result = plan.final.result()
    assert result.after["mention_f1"] > 0.9
    assert result.before["mention_f1"] == plan.final.finder.result().before["mention_f1"]


def test_its_tags_are_those_of_the_stock_libraries(runs):
    import adapters
    import safetensors.torch

    saved = runs[0] / "runs/recipe/model"
    stock = transformers.AutoModel.from_pretrained(saved / "backbone")
    adapters.init(stock)
    stock.load_adapter(str(saved / "adapters/mentions"), use_safetensors=True, set_active=True)
    head, text = safetensors.torch.load_file(saved / "heads/mentions.safetensors"), "the big renal"
    tokens = transformers.AutoTokenizer.from_pretrained(saved / "tokenizer")(
        text, return_tensors="pt"
    )
    with torch.no_grad():
        logits = stock.eval()(**tokens).last_hidden_state[0, 1:-1] @ head["weight"].T + head["bias"]
        [tagged] = tag_texts([text], keblm_ray.load(saved)._network.mention_encoder)
    assert tagged.tags == pytest.approx(logits.softmax(1).numpy(), abs=1e-5)


def test_the_adapter_leaves_vectors_alone(runs):
    folder, _ = runs
    backbone, alone = (keblm_ray.load(folder / name) for name in ("backbone", "runs/alone"))
    assert np.array_equal(alone.embed(TEXTS), backbone.embed(TEXTS))
    assert keblm_ray.load(folder / "runs/recipe").explain("big eye").adapters == ["synonyms"]
    with pytest.raises(InputError, match="its export would be its backbone"):
        alone.export(folder / "exported")


def test_annotate_uses_it_in_any_batch_and_as_another_models_tagger(runs):
    folder, _ = runs
    backbone, alone = (keblm_ray.load(folder / name) for name in ("backbone", "runs/alone"))
    terms = folder / "terms.obo"
    spans = alone.annotate(TEXTS, dictionary=terms)
    assert [span.text for span in backbone.annotate(TEXTS, dictionary=terms)[0]] == [
        "renal",
        "sore eye",
    ]
    assert [(span.text, span.negated) for span in spans[0][1:]] == [("sore eye", True)]
    assert [span.text for span in spans[2]] == ["enlarged kidney", "bent nose"]
    assert spans == [alone.annotate([text], dictionary=terms)[0] for text in TEXTS]
    assert spans == backbone.annotate(TEXTS, alone, terms)
    with open_finder(alone, alone, terms) as finder:
        [(_, proposals)] = finder.propose(TEXTS[:1])
    assert ("big renal", "longer") in [(TEXTS[0][slice(*p.found[:2])], p.kind) for p in proposals]


def test_acronyms_of_a_kind_that_it_never_learnt_all_stand(runs, tmp_path):
    (tmp_path / "drugs.csv").write_text("concept_id,name\nD1,methotrexate\nD1,MTX\n")
    model = keblm_ray.load(runs[0] / "runs/alone")
    model._network.mention_encoder.head.bias.data[0] = 100  # It now takes nothing for a mention.
    [[span]] = model.annotate(["She takes MTX weekly."], dictionary=tmp_path / "drugs.csv")
    assert span.concept_id == "D1"


def test_a_run_marks_its_own_documents_on_a_page_of_their_own(runs):
    folder, plan = runs
    mark_documents(plan)
    page = (folder / "runs/recipe/marked.html").read_text()
    assert page.count("<mark") >= 20
    assert "XP:" in page
    written = plan.run.marked_page.stamp()
    mark_documents(plan)
    assert plan.run.marked_page.stamp() == written


def test_a_tagger_starts_as_the_adapter_and_a_linker_without_it(runs, keblm):
    run, text = runs[0] / "runs/recipe", "The sore eye is of 3."
    spans = [{"start": 4, "end": 12, "type": "finding", "concept_id": "XP:000000"}]
    rows = (json.dumps({"text": f"{text} {n}", "spans": spans}) for n in range(10))
    Path("spans.jsonl").write_text("\n".join(rows))
    for task, keys in ("tagging", ""), ("linking", f"dictionary: {runs[0] / 'terms.obo'}"):
        Path(f"{task}.yaml").write_text(
            f"task: {task}\ntrain: spans.jsonl\nsteps: 1\nlr: 1e-9\n{keys}"
        )
    keblm("finetune", "tagging.yaml", "head_lr=1e-9", "--model", str(run), "--out", "tagger")
    keblm("finetune", "linking.yaml", "--model", str(run), "--out", "linker")
    [[span]] = keblm_ray.load("tagger").predict([text])
    assert (span.text, span.type) == ("sore eye", "finding")
    # With so few labels, the dictionary's matches stand beside its spans.
    tagger, terms = keblm_ray.load("tagger"), runs[0] / "terms.obo"
    tagger._encoder.head.bias.data[0] = 100
    assert tagger.predict(["X has sore eye."]) == [[]]
    [[span]] = tagger.annotate(["X has sore eye."], dictionary=terms)
    assert (span.text, span.type) == ("sore eye", "finding")
    alone = "tagging.yaml", "head_lr=1e-9", "join_matches=false"
    joined = EvalModel("", SavedModel.from_pretrained("tagger"), "first", Location.of("answers"))
    stored_under = joined._fingerprint
    keblm("finetune", *alone, "--model", str(run), "--out", "tagger")
    assert replace(joined, saved=SavedModel.from_pretrained("tagger"))._fingerprint != stored_under
    assert len(list(Path("tagger/trials").iterdir())) == 1
    tagger = keblm_ray.load("tagger")
    tagger._encoder.head.bias.data[0] = 100
    assert tagger.annotate(["X has sore eye."], dictionary=terms) == [[]]
    linker = SavedModel.from_pretrained("linker")
    assert (list(linker.manifest.adapters), linker.finder) == (["synonyms"], None)
    assert replace(SavedModel.from_pretrained(str(run)), adapters=()).finder_head is None


@pytest.mark.slow
def test_ray_trains_it_on_two_workers_beside_another_adapter(project):
    write_notes(project.folder)
    keys = "adapters.mentions.steps=40", "adapters.mentions.workers=2", "consolidate.steps=4"
    printed = project.keblm("run", "recipe.yaml", *WITH_SYNONYMS, *keys).stdout
    assert "mention_f1" in printed
    assert "marked.html" in printed
    stages = project.summary()
    assert stages["consolidate"]["started"] > stages["mentions"]["finished"]
    assert stages["mentions"]["after"]["mention_f1"] > 0.5
    report = (project.out / "report.html").read_text()
    assert '<a href="marked.html">' in report
    assert "of the 9" not in report
    assert "of the 9" in (project.out / "marked.html").read_text()
