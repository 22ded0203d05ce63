import json
import random
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import spearmanr
from sklearn.feature_extraction.text import TfidfVectorizer

import keblm_ray
from keblm_ray.errors import InputError
from keblm_ray.store import Location
from keblm_ray.tasks.base import TaskData
from keblm_ray.tasks.evaluator import Evaluator
from keblm_ray.tasks.examples import RatedPair
from keblm_ray.tasks.grid import load_task
from keblm_ray.tasks.similarity import Similarity
from tests.tasks.corpora import write_ratings, write_tasks


def read(folder, *overrides):
    return load_task(Location.of(folder / "similarity.yaml"), overrides).read()


@pytest.mark.parametrize("seed", range(20))
def test_spearman_is_scipys_with_ties(seed):
    rng = random.Random(seed)
    ratings, cosines = ([0, 9, *rng.choices(range(n), k=30)] for n in (4, 9))
    pairs = [RatedPair(str(n), str(n), "a", "b", each) for n, each in enumerate(ratings)]
    evaluator = Evaluator(Similarity(), TaskData({"dev": pairs}), "dev")
    score = evaluator.score(cosines)["spearman"]
    assert score == pytest.approx(spearmanr(ratings, cosines).statistic)
    assert evaluator.score([1] * 32) == {"spearman": 0}


def test_evaluate_scores_the_vectors_that_embed_gives_beside_tf_idf(keblm, project):
    write_ratings(project.folder)
    printed = keblm("evaluate", "similarity.yaml", "--model", "backbone", "pooling=mean")
    scores = json.loads(printed.out)
    for split, pairs in read(project.folder).splits.items():
        texts = [text for pair in pairs for text in (pair.first, pair.second)]
        weigh = TfidfVectorizer(analyzer="char_wb", ngram_range=(3, 3)).fit(set(texts))
        ours = keblm_ray.load("backbone").embed(texts, pooling="mean")
        for key, vectors in (
            ("spearman", ours),
            ("tfidf_spearman", weigh.transform(texts).toarray()),
        ):
            unit = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
            cosines = (unit[::2] * unit[1::2]).sum(1).round(6)
            expected = spearmanr([pair.rating for pair in pairs], cosines).statistic
            assert scores[split][key] == pytest.approx(expected, abs=2e-3)
        assert scores[split]["pairs"] == len(pairs)


def test_dev_follows_from_the_pairs_alone_and_shares_none_with_test(tmp_path):
    write_ratings(tmp_path)
    before = read(tmp_path).splits
    header, *rows = (tmp_path / "ratings.csv").read_text().splitlines()
    turned = ["{1},{0},{2}".format(*row.upper().split(",")) for row in reversed(rows)]
    (tmp_path / "ratings.csv").write_text("\n".join([header, *turned]))
    for split, pairs in read(tmp_path).splits.items():
        ours = {(pair.second.lower(), pair.first.lower()) for pair in pairs}
        assert ours == {(pair.first, pair.second) for pair in before[split]}
    dev, test = ({(x.first, x.second) for x in before[split]} for split in ("dev", "test"))
    assert not dev & test
    assert len(dev) - len(test) in (0, 1)
    assert list(read(tmp_path, "dev_share=null").splits) == ["test"]


def test_dev_share_takes_from_train_where_there_is_one(tmp_path):
    write_tasks(tmp_path)
    splits = (
        load_task(Location.of(tmp_path / "pairs.yaml"), ["dev=null", "dev_share=0.25"])
        .read()
        .splits
    )
    assert {name: len(each) for name, each in splits.items()} == {
        "train": 72,
        "dev": 24,
        "test": 24,
    }
    with pytest.raises(InputError, match="leave out this key or dev"):
        load_task(Location.of(tmp_path / "pairs.yaml"), ["dev_share=0.25"])


def test_a_decimal_comma_is_read(tmp_path):
    write_ratings(tmp_path)
    clean, file = read(tmp_path).splits, tmp_path / "ratings.csv"
    file.write_text(file.read_text().replace(",", ";").replace(".", ","))
    assert read(tmp_path).splits == clean


@pytest.mark.parametrize(
    ("rows", "problem"),
    [
        ("a,b,high", "line 2: rating is not a number"),
        ("a,b,nan", "line 2: rating is not a number"),
        ("a,b,1\nc,d,", "line 3: rating is empty"),
        ("a,b,1\nc,d,1", "all its pairs have one rating"),
    ],
)
def test_bad_ratings_are_refused(tmp_path, rows, problem):
    write_ratings(tmp_path)
    (tmp_path / "ratings.csv").write_text(f"text1,text2,rating\n{rows}\n")
    with pytest.raises(InputError, match=problem):
        read(tmp_path, "dev_share=null")


def test_it_is_not_fine_tuned(keblm):
    write_ratings(Path())
    refused = keblm("finetune", "similarity.yaml", "--model", "backbone", "--out", "o", status=2)
    assert "similarity is only scored" in refused.err
