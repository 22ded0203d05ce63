import json
from collections import Counter
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pytest
import torch
from pytorch_metric_learning.losses import NTXentLoss
from sklearn.metrics import label_ranking_average_precision_score
from torch.nn.functional import normalize

import keblm_ray
from keblm_ray.data.batches import make_steps
from keblm_ray.errors import InputError
from keblm_ray.model.batch import Batch
from keblm_ray.model.fused import BACKBONE
from keblm_ray.objectives.consolidation import ContrastiveConsolidation
from keblm_ray.objectives.descriptions import DescriptionsInfoNCE
from keblm_ray.objectives.losses import info_nce
from keblm_ray.objectives.relations import RelationsInfoNCE
from keblm_ray.objectives.synonyms import SynonymsInfoNCE, hard_negative_keys
from keblm_ray.objectives.texts import PAIRS
from keblm_ray.sources.tables import Tally
from keblm_ray.sources.umls import WORDS
from keblm_ray.store.record import FORMAT
from keblm_ray.train.learners import make_learner
from tests.objectives.partitions import examples_of, table
from tests.project import CONTRASTIVE, CPU, infer, scramble, whole_batches
from tests.stock import load_stock
from tests.train.workers import train_to_the_end


def pairs_of(examples):
    both = (table for table in (examples.train, examples.held_out) if "first" in table.column_names)
    return {(row["first"], row["second"]) for table in both for row in table.to_pylist()}


@pytest.mark.parametrize("seed", range(10))
def test_the_loss_is_pytorch_metric_learnings(seed):
    """Pairs that share a concept are neither positives nor negatives of each other."""
    torch.manual_seed(seed)
    vectors = normalize(torch.randn(24, 8, dtype=torch.float64)).requires_grad_()
    concepts = torch.randint(10 + 10 * seed, (24,))
    ends = [set(concepts[i // 2 * 2 :][:2].tolist()) for i in range(24)]
    across = [(i, j) for i in range(24) for j in range(24) if (i + j) % 2]
    rivals = torch.tensor([(i, j) for i, j in across if not ends[i] & ends[j]])
    texts = torch.arange(24)
    expected = NTXentLoss(1 / 7)(vectors, indices_tuple=(texts, texts ^ 1, *rivals.T))
    torch.testing.assert_close(info_nce(vectors, concepts, scale=7), expected)


def test_a_batch_of_one_concept_has_no_loss_and_no_nan():
    vectors = normalize(torch.randn(6, 8)).requires_grad_()
    loss = info_nce(vectors, torch.zeros(6), 20)
    assert loss == 0
    assert not torch.autograd.grad(loss, vectors)[0].any()


def test_names_are_spelt_as_the_linker_spells_them_and_trivial_pairs_are_left_out():
    names = ["Cyst of the Kidney", "kidney cyst", "Cysts, Kidney", "Renal-cyst", "RENAL CYST"]
    rows = [("A", name) for name in names] + [("B", "AIDS"), ("B", "aids"), ("C", "M"), ("C", "MS")]
    rows += [(f"D{n}", f"{word} {n}") for n in range(40) for word in ("big", "large")]
    concepts = [(id, name, []) for id, name in dict(reversed(rows)).items()]
    examples, _ = examples_of(SynonymsInfoNCE(), concepts, names=rows)
    ours = {pair for pair in pairs_of(examples) if not pair[0].startswith("big")}
    assert ours == {("kidney cyst", "renal cyst"), ("m", "ms")}
    assert examples.tally.dropped["differs from another name only in spelling or order"] == 4


def test_a_description_is_paired_with_its_name_or_else_its_halves_are():
    texts = [("A", "Seen in E. coli cells. More follows."), ("B", "The molecule is an acid salt")]
    examples, _ = examples_of(DescriptionsInfoNCE(), [("A", "X-1", [])], descriptions=texts)
    assert pairs_of(examples) == {
        ("seen in e coli cells", "x 1"),
        ("the molecule is", "an acid salt"),
    }


def test_a_held_out_relation_is_not_trained_on_the_other_way_round():
    concepts = [(f"C{i}", f"Name {i}", []) for i in range(20)]
    triples = [(f"C{i}", "near", f"C{j}") for i in range(20) for j in range(21) if i != j]
    examples, _ = examples_of(RelationsInfoNCE(), concepts, triples=triples)
    train, held_out = (
        {frozenset(row.values()) for row in table.to_pylist()}
        for table in (examples.train, examples.held_out)
    )
    assert len(held_out) > 3
    assert not train & held_out
    assert examples.tally.dropped == {"a concept has no name": 20}


def test_a_denied_relation_makes_no_pair():
    concepts = [(f"{id}{n}", f"{id} {n}", []) for id in ("head", "tail") for n in range(3)]
    triples = [(f"head{n}", WORDS[key], f"tail{n}") for n, key in enumerate(["isa", "XR", "PAR"])]
    examples, _ = examples_of(RelationsInfoNCE(), concepts, triples=triples)
    assert pairs_of(examples) == {("head 0", "tail 0"), ("head 2", "tail 2")}


def test_the_loss_does_not_gain_by_making_two_types_of_concept_alike():
    """Drugs and diseases lie apart, and each drug is somewhat nearer to its own disease."""
    own = torch.eye(16).repeat_interleave(2, 0)
    vectors = normalize(torch.cat([0.3 * own, torch.eye(2).repeat(16, 1)], 1))
    collapsed = normalize(torch.ones_like(vectors))
    scale, concepts = RelationsInfoNCE.sentence_encoder_scale, torch.arange(32)
    assert info_nce(vectors, concepts, scale) < info_nce(collapsed, concepts, scale)


def test_a_tail_is_ranked_among_the_next_triples_tails():
    vectors = normalize(torch.randn(80, 4, generator=torch.Generator().manual_seed(0)))
    batch = Batch(np.zeros(80, int), np.ones(80, int), np.arange(80), np.arange(80))
    cosines = [
        [vectors[2 * i] @ vectors[(2 * (i + n) + 1) % 80] for n in range(16)] for i in range(40)
    ]
    expected = label_ranking_average_precision_score(np.eye(16)[[0] * 40], cosines)
    assert RelationsInfoNCE().score(lambda _: vectors, None, [batch]) == pytest.approx(expected)


@pytest.mark.parametrize("seed", range(5))
def test_neighbours_share_a_word_and_a_key_follows_from_its_own_row(seed):
    rng = np.random.default_rng(seed)
    names = sorted({f"w{rng.zipf(1.5) % 200} v{rng.integers(300)} only{n}" for n in range(2000)})
    pairs = pa.table([names[::-1], names, names, names], schema=PAIRS)
    keys = hard_negative_keys(pairs, pairs["second"])
    assert len(set(keys)) == len(keys)
    assert keys.min() >= 0
    assert np.array_equal(hard_negative_keys(pairs.slice(700, 50), pairs["second"]), keys[700:750])
    assert not len(hard_negative_keys(pairs.slice(0, 0), pairs["second"]))

    words = [set(names[row].split()) for row in np.argsort(keys)]
    shared = [a & b for a, b in pairwise(words)]
    assert np.mean(list(map(bool, shared))) > 0.65
    assert max(Counter(keys >> 24).values()) < 20, "a common word would fill a batch"


@pytest.mark.parametrize(
    ("examples", "steps"), [(100, 4), (5000, 157), (12_800, 300), (1_280_000, 10_000)]
)
def test_a_stage_is_sized_for_its_examples(examples, steps):
    assert SynonymsInfoNCE().total_steps(examples) == steps
    assert SynonymsInfoNCE(epochs=1).total_steps(examples) == -(-examples // 128)


def test_consolidation_reads_the_end_of_a_long_document_too(shared_project):
    tokenizer = shared_project().plan().final.backbone.tokenizer
    documents = pa.table({"text": ["kidney " * 250 + "heart"] * 32})
    batch = ContrastiveConsolidation().encode(documents, {}, tokenizer, np.random.default_rng(0))
    [[last]] = tokenizer.pieces(["heart"])
    assert 0 < np.count_nonzero(batch.ids == last) < 32


def test_consolidation_is_sized_by_the_adapters_and_not_by_the_corpus():
    sizes = [
        ContrastiveConsolidation().total_steps(30_000_000, each)
        for each in ([4], [300] * 3, [10**6])
    ]
    assert sizes == [30, 135, 2000]
    settings = ContrastiveConsolidation(batch_size=24, replay_batch_size=64)
    assert settings.replay_of(SynonymsInfoNCE()).batch_size == 72


def test_a_new_adapter_changes_nothing(project):
    stage = project.stage("synonyms", *CONTRASTIVE)
    learner, [part] = make_learner(stage, CPU), whole_batches(stage, 0, 1)
    torch.testing.assert_close(infer(learner)(part.batch), infer(learner, BACKBONE)(part.batch))


@pytest.mark.parametrize("pooling", ["first", "mean"])
def test_micro_batches_change_no_gradient(project, pooling):
    settings = [
        f"adapters.{x}.pooling={pooling}" for x in ("synonyms", "descriptions", "relations")
    ]
    gradients = []
    for more in ([], ["adapters.synonyms.micro_batch_size=3"]):
        stage = project.stage("synonyms", *CONTRASTIVE, *settings, *more)
        learner, [part] = scramble(make_learner(stage, CPU)), whole_batches(stage, 0, 1)
        gradients.append(torch.autograd.grad(learner.loss(part), list(learner.weights.values())))
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)
    with pytest.raises(InputError, match="give all of them one pooling"):
        project.plan(
            *CONTRASTIVE, "adapters.synonyms.pooling=first", "adapters.relations.pooling=mean"
        )
    plan = project.plan(*CONTRASTIVE, "adapters.synonyms.pooling=first")
    assert {stage.pooling for stage in plan.stages} == {"first"}


def test_replay_takes_each_adapters_pairs_in_turn_and_triples_are_still_matched(project):
    triples = "adapters.triples={objective: triples, batch_size: 8}"
    stage = project.stage("consolidate", *CONTRASTIVE, triples)
    steps = list(make_steps(stage, 0, 20))
    assert Counter(step.teacher for step in steps) == {None: 2, 0: 5, 1: 5, 2: 4, 3: 4}
    assert {(x.teacher, len(x.batch.lengths)) for x in steps if x.teacher} == {
        (1, 256),
        (2, 256),
        (3, 16),
    }
    [alone] = make_steps(stage, 7, 8)
    assert np.array_equal(alone.batch.ids, steps[7].batch.ids)
    learner = scramble(make_learner(stage, CPU))
    assert all(learner.loss(step.split(1)[0]).isfinite() for step in steps[:5])


@pytest.mark.usefixtures("one_worker")
def test_every_stage_learns_and_the_model_gives_the_vectors_that_it_learnt(keblm, project):
    keys = *CONTRASTIVE, "consolidate.lr=1e-2"
    project.opened(*keys)
    plan = project.prepared(*keys)
    for stage in plan.stages:
        train_to_the_end(stage, 60)
    for result in (stage.result() for stage in plan.adapters):
        [(metric, before)] = result.before.items()
        sign = -1 if metric.endswith("loss") else 1
        for after in (result.after[metric], plan.final.result().after[metric]):
            assert sign * (after - before) > 0.05, metric

    keblm("run", "recipe.yaml", *keys)
    assert "Nothing to train" in keblm("run", "runs/recipe/recipe.yaml").err
    manifest = json.loads((project.out / "model/manifest.json").read_text())
    assert manifest["pooling"] == "mean"
    assert manifest["format"] == FORMAT, "the first release would ignore the pooling"
    stock, model = load_stock(project.out), keblm_ray.load(project.out)
    hidden = stock["model"](**stock["tokenizer"]("big kidney", return_tensors="pt"))[0][0]
    np.testing.assert_allclose(model.embed(["big kidney"])[0], hidden.mean(0).detach(), atol=1e-4)

    store = plan.adapters[2].store
    queries, names = store.held_out().to_pydict(), store.lookup()["candidates"]["name"].to_pylist()
    left, right = (normalize(torch.tensor(model.embed(x))) for x in (queries["name"], names))
    found = np.array(names)[(left @ right.T).argmax(1)] == queries["preferred"]
    assert found.mean() == pytest.approx(plan.final.result().after["synonym_top1"])


def as_a_sentence_encoder(project):
    (project.folder / "backbone/1_Pooling").mkdir()
    (project.folder / "backbone/1_Pooling/config.json").write_text('{"pooling_mode": "mean"}')


def test_only_a_sentence_encoders_fusion_is_the_mean_unless_the_recipe_tunes_it(project):
    def fusion(keys):
        return project.plan(*CONTRASTIVE, f"consolidate={keys}").recipe.consolidate.fusion

    assert [fusion("{}"), fusion("{fusion: mean}")] == ["learned", "mean"]
    as_a_sentence_encoder(project)
    assert {fusion(x) for x in ("{}", "{batch_size: 8}", "{steps: null, lr: null}")} == {"mean"}
    tuned = "{steps: 9}", "{replay: 0.5}", "{replay_weight: 2}", "{fusion: learned}"
    assert set(map(fusion, tuned)) == {"learned"}


@pytest.mark.usefixtures("one_worker")
def test_a_mean_fusion_gives_what_one_stock_adapter_gives_that_holds_all_three(keblm, project):
    as_a_sentence_encoder(project)
    keys = *CONTRASTIVE, "consolidate={batch_size: 16, held_out: {share: 0.2}}"
    project.opened(*keys)
    stage = project.stage("consolidate", *keys)
    assert project.plan(*keys).steps(stage) == 30
    assert {step.teacher for step in make_steps(stage, 0, 30)} == {None}
    train_to_the_end(stage, 30)
    assert "Nothing to train" in keblm("run", "recipe.yaml", *keys).err
    assert "Nothing to train" in keblm("run", "runs/recipe/recipe.yaml").err
    assert "is the plain mean" in (project.out / "report.html").read_text()

    stock, text = load_stock(project.out), "big kidney"
    adapters = [each.name for each in stage.adapters]
    for layer in stock["model"].base_model.encoder.layer:
        own = [layer.output.adapters[name] for name in adapters]
        for up in (each.adapter_up for each in own):
            up.weight.data /= len(own)
            up.bias.data /= len(own)
        first = own[0]  # One adapter as wide as all three gives their sum.
        down, up = first.adapter_down[0], first.adapter_up
        down.weight.data = torch.cat([each.adapter_down[0].weight for each in own])
        down.bias.data = torch.cat([each.adapter_down[0].bias for each in own])
        up.weight.data = torch.cat([each.adapter_up.weight for each in own], 1)
        up.bias.data = sum(each.adapter_up.bias for each in own)
    stock["model"].set_active_adapters(adapters[0])
    hidden = stock["model"](**stock["tokenizer"](text, return_tensors="pt"))[0][0]
    ours = keblm_ray.load(project.out).embed([text])[0]
    np.testing.assert_allclose(ours, hidden.mean(0).detach(), atol=1e-4)


def test_a_source_without_names_and_a_partition_without_rows_are_built():
    texts = [(f"C{n}", f"The molecule is acid number {n} of the list.") for n in range(40)]
    examples, _ = examples_of(DescriptionsInfoNCE(), [], descriptions=texts)
    keys = hard_negative_keys(examples.train, pa.chunked_array([], pa.string()))
    assert len(set(keys)) == len(examples.train) > 30
    assert len(SynonymsInfoNCE().distinct_names(table("names", []), Tally())) == 0
