"""A cased BERT, RoBERTa and XLM-R, through both methods of pretraining."""

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

import keblm_ray
from tests.backbones import CASED
from tests.project import CONTRASTIVE, Project, whole_batches
from tests.stock import stock_states

TEXTS = ["Big KIDNEY", "big kidney", "<mask> [MASK] é", "the liver has a small heart " * 30]


@pytest.fixture(params=["bert", "roberta", "xlm-roberta"])
def project(request, tmp_path):
    return Project.create(tmp_path, request.param, vocabulary=CASED)


@pytest.mark.usefixtures("one_worker", "without_ray")
@pytest.mark.parametrize("method", [(), CONTRASTIVE], ids=["keblm", "contrastive"])
def test_a_run_masks_the_right_tokens_and_its_model_is_the_stock_one(keblm, project, method):
    keblm("run", "recipe.yaml", *method, "consolidate.replay=0")
    stage, stock = (
        project.plan(*method, "consolidate.replay=0").final,
        "runs/recipe/model/tokenizer",
    )
    tokenizer, [step] = AutoTokenizer.from_pretrained(stock), whole_batches(stage, 0, 1)
    batch = step.batch
    assert 0.6 < np.mean(batch.ids[batch.rows] == tokenizer.mask_token_id) < 0.95
    assert not np.isin(batch.labels, tokenizer.all_special_ids).any()

    states = stock_states(project.out, TEXTS)
    assert len(states[-1]) == tokenizer.model_max_length
    expected = torch.stack([rows.mean(0) if method else rows[0] for rows in states])
    vectors = keblm_ray.load(project.out).embed(TEXTS)
    np.testing.assert_allclose(vectors, expected, atol=1e-4)
    assert not np.allclose(vectors[0], vectors[1], atol=1e-3)
