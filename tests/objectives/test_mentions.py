import random
import re
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
import torch
from torch import nn

from keblm_ray.data.batches import make_steps
from keblm_ray.errors import InputError
from keblm_ray.linking.dictionary import Dictionary
from keblm_ray.linking.matcher import Matcher
from keblm_ray.model.batch import Batch
from keblm_ray.objectives import mentions, weak_labels
from keblm_ray.objectives.mentions import MentionLoss, Tags
from keblm_ray.sources.dictionaries import Names
from tests.notes import MENTIONS, WITH_SYNONYMS, write_notes
from tests.project import Project
from tests.train.workers import interrupt, train_to_the_end

OUTSIDE, BEGIN, INSIDE = Tags


def dictionary_of(names):
    table = pa.table({"concept_id": [f"C{n}" for n in range(len(names))], "name": names})
    return Dictionary.of([Names(table, table, [])], strip_punctuation=True)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    project = Project.create(tmp_path_factory.mktemp("mentions"))
    write_notes(project.folder)
    return project


@pytest.fixture(scope="module")
def stage(project):
    return project.stage("mentions", *MENTIONS)


def test_sentences_have_the_matchers_spans_and_few_have_none():
    matcher, rng = (
        Matcher(dictionary_of(["chest pain", "fever", "Anemia, Aplastic"])),
        random.Random(0),
    )
    pieces = ["chest pain", "fevers", "aplastic anaemia", "and", "x-ray", "(", "5 mg", "café", ","]
    for _ in range(60):
        sentences = [
            f"Then {' '.join(rng.choices(pieces, k=rng.choice([1, 5, 130])))} too."
            for _ in range(3)
        ]
        document = " ".join(sentences + [f"Nothing in {n} cases." for n in range(9)])
        rows = list(weak_labels.tag_sentences(document, matcher))
        assert all(len(text.split(" ")) == len(tags) <= 102 for text, tags in rows)
        assert not any(re.search("^I|OI", tags) for _, tags in rows)
        tagged = [
            " ".join(text.split(" ")[slice(*run.span())])
            for text, tags in rows
            for run in re.finditer("BI*", tags)
        ]
        assert tagged == [document[start:end] for start, end, _ in matcher.find(document)]
        with_match = sum("B" in tags for _, tags in rows)
        assert 1 <= len(rows) - with_match <= with_match // 3 + 1


def test_names_are_spelt_as_a_sentence_has_them():
    names = [
        "Anemia, Aplastic",
        "HEMOPHILIA A",
        "Diabetes, Type 2",
        "HIV Infection",
        "Fever (finding)",
    ]
    left_out = ["BRCA1", "COPD", "Disease", "Leukemia, Myeloid, Acute", "a b c d e f g h i"]
    spelt = weak_labels.names_as_in_text(dictionary_of(["Asthma, NOS", *names, *left_out]))
    assert spelt["name"].to_pylist() == [
        *("asthma", "aplastic anemia", "hemophilia A", "diabetes type 2", "HIV infection", "fever")
    ]


def test_a_word_that_is_used_as_mentions_are_is_a_head_though_it_is_no_name():
    rng = random.Random(0)
    words = ["".join(rng.choices("bcdfgklmnp", k=7)) for _ in range(160)]
    diseases, lacking, drugs = words[:70], words[70:80], words[80:]
    rows = [(f"she suffers from {word} today", "OOOBO") for word in diseases]
    rows += [(f"she suffers from {word} today", "OOOOO") for word in lacking]
    rows += [(f"he was given {word} tablets", "OOOOO") for word in drugs]
    sentences = pa.table(list(zip(*rows * 8, strict=True)), schema=weak_labels.SENTENCES)
    names = pa.table({"concept": [0], "name": ["hereditary suffers"]})
    roles = weak_labels.word_roles(sentences, names).to_pydict()
    head = dict(zip(roles["word"], roles["head"], strict=True))
    assert min(head[word] for word in lacking) > mentions.SURE_HEAD
    assert max(head[word] for word in drugs) < mentions.SURE_HEAD / 2
    assert head["she"] == 0


def test_the_loss_is_its_equation():
    labels = np.array([OUTSIDE, BEGIN, INSIDE, BEGIN | INSIDE, Tags.ANY])
    logits = torch.randn(5, 3, generator=torch.Generator().manual_seed(0))
    batch = Batch(np.zeros(5, int), np.array([5]), np.arange(5), labels)
    p = logits.softmax(1)
    losses = [2 * (1 - p[0, 0].sqrt()), *(-x.log() for x in (p[1, 1], p[2, 2], p[3, 1:].sum())), 0]
    assert MentionLoss()(lambda _: logits, nn.Identity(), batch) == pytest.approx(sum(losses) / 5)


def test_doubts_and_crops_leave_every_sentence_a_way_to_be_right():
    rng = np.random.default_rng(0)
    for _ in range(500):
        tags = [OUTSIDE]
        for _ in range(rng.integers(20)):
            tags += [[OUTSIDE], [OUTSIDE], [BEGIN], [BEGIN, INSIDE, INSIDE]][rng.integers(4)]
        words = [f"{place}" if rng.random() < 0.9 else "-" for place in range(len(tags))]
        roles = [mentions.Role(rng.choice([0, 0, 0.1, 0.9]), rng.random() < 0.6) for _ in tags]
        sentence = mentions.Sentence(
            words, list(tags), [n for n, t in enumerate(tags) if t == BEGIN]
        )
        mentions._add_doubts(sentence, roles, rng)
        # A match keeps its tags, and only a sure head stops being O.
        for before, after, role in zip(tags, sentence.tags, roles, strict=True):
            assert before & after or role.head > mentions.SURE_HEAD
        cropped = mentions._cropped(sentence, rng)
        assert " ".join(cropped.words) in " ".join(words)
        assert cropped.tags[0] != INSIDE
        assert cropped.tags.count(INSIDE) % 2 == 0  # No match is cut.


def test_batches_swap_in_names_that_the_corpus_lacks_and_depend_only_on_their_step(stage):
    steps = list(make_steps(stage, 0, 12))
    [again] = make_steps(stage, 7, 8)
    assert again.batch.ids.tolist() == steps[7].batch.ids.tolist()
    assert again.batch.labels.tolist() == steps[7].batch.labels.tolist()
    batch, pieces = Batch.join([step.batch for step in steps]), stage.backbone.tokenizer.pieces
    tags = {
        word: set(batch.labels[batch.ids[batch.rows] == pieces([word])[0][0]].tolist())
        for word in ("the", "kidney", "big")
    }
    assert tags["the"] == {OUTSIDE}
    assert tags["kidney"] == {INSIDE}
    assert BEGIN in tags["big"]
    # The corpus has "cardiac" only after a quality, and the vocabulary also has it alone.
    many = Batch.join([step.batch for step in make_steps(stage, 0, 60)])
    assert BEGIN in many.labels[many.ids[many.rows] == pieces(["cardiac"])[0][0]]


def test_a_stage_that_is_interrupted_ends_with_the_same_weights(project, one_worker):
    short = "adapters.mentions.steps=6", "adapters.mentions.checkpoint_every=2"
    whole, resumed = (
        replace(project, run=run).stage("mentions", *MENTIONS, *short)
        for run in ("whole", "resumed")
    )
    interrupt(resumed, 6, at=3)
    assert resumed.checkpoint_file.exists()
    for stage in (whole, resumed):
        train_to_the_end(stage, 6)
    assert resumed.result().checksums == whole.result().checksums


def test_the_adapter_trains_beside_the_others_and_is_not_fused(project):
    alone, both = project.plan(*MENTIONS), project.plan(*WITH_SYNONYMS)
    assert [stage.name for stage in alone.stages] == ["mentions"]
    assert [stage.name for stage in both.stages] == ["synonyms", "mentions", "consolidate"]
    assert [stage.name for stage in both.final.adapters] == ["synonyms"]
    assert both.final.finder.fingerprint == alone.final.fingerprint
    swapped = project.plan(*WITH_SYNONYMS, "adapters.mentions.swap=0.1")
    assert swapped.final.fingerprint != both.final.fingerprint
    assert swapped.final.finder.store == both.final.finder.store


@pytest.mark.parametrize(
    ("override", "problem"),
    [
        ("adapters.mentions.sources=[notes]", "no source has a names table"),
        ("adapters.more={objective: mentions}", "a model has one adapter for mentions"),
    ],
)
def test_a_recipe_that_cannot_work_is_refused(project, override, problem):
    with pytest.raises(InputError, match=problem):
        project.plan(*MENTIONS, override)


def test_a_corpus_that_never_mentions_the_vocabulary_is_refused(project):
    (project.folder / "drugs.csv").write_text("concept_id,name\nD1,aspirin\nD2,heparin\n")
    drugs = "sources.drugs={format: table, path: drugs.csv}"
    with pytest.raises(InputError, match="finds none of its sources' names"):
        project.prepared(*MENTIONS, drugs, "adapters.mentions.sources=[drugs, notes]")
