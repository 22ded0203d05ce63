"""Exported folders, on the current transformers, sentence-transformers and ONNX Runtime."""

import json
import os
import random
import subprocess
import sys
import textwrap
from itertools import cycle, pairwise
from operator import itemgetter
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from tokenizers.processors import TemplateProcessing

import keblm_ray
from keblm_ray.model.backbone import ARCHITECTURES
from keblm_ray.pretrain.publish import publish_model
from tests.backbones import CASED, save_backbone
from tests.model.encoders import CURRENT, require_current_libraries
from tests.project import CONTRASTIVE, Project, full_disk
from tests.tasks.corpora import write_tasks

TEXTS = ["big kidney", "Small HEART of the liver", "x", "肾囊肿 é [SEP] <mask>", "liver " * 999]
PARTS = ["small", "heart", "big", "Kidney", "liver", *" " * 6, *"\n\t-.:é\u00ad", "-\n", "\n\n"]
INPUTS = {
    None: TEXTS,
    "pairs": list(pairwise(TEXTS)),
    "tagging": [
        "the KIDNEY has x0 Enlarged Rénal",
        "the liver has x1 small heart",
        "kidney (small heart), big-liver±2.",
        "the liver has x1 small\r\n  heart and\tbig \u00a0 kid\u00adney, Re\u0301nal 肾 \u200b <s>",
        "Findings:\n- small\n- heart\n\nThe liver has a big kid-\nney in it.",
        textwrap.fill("the liver has x1 small heart of the big kidney. " * 30, 70),
        " \n",
        *("".join(random.Random(seed).choices(PARTS, k=40)) for seed in range(6)),
    ],
}


def fused_run(folder, model_type, *overrides):
    project = Project.create(folder, model_type)
    publish_model(project.finished(*overrides))
    return project.out


def on_a_colleagues_machine(models, folder):
    """Exports each model, and gives the answers of its folder."""
    require_current_libraries()
    folders = [folder / f"exported-{number}" for number in range(len(models))]
    for model, own in zip(models, folders, strict=True):
        model.export(own / "model", int8=model is models[0])
    asked = {str(x): (m.task, INPUTS[m.task]) for x, m in zip(folders, models, strict=True)}
    done = subprocess.run(
        [CURRENT, "-P", Path(__file__).with_name("colleague.py")],
        input=json.dumps(asked),
        env=os.environ | {"HF_MODULES_CACHE": str(folder / "modules"), "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert "MISSING" not in done.stderr, done.stderr
    found = json.loads(done.stdout)
    assert found["transformers"].startswith("5.")
    return [found[str(each)] for each in folders]


def with_modernberts_kind_of_tokenizer(folder):
    """It reads bytes as RoBERTa's does, but a token's offsets include the space before it."""
    own = transformers.AutoTokenizer.from_pretrained(save_backbone(folder, "roberta"))
    own.backend_tokenizer.post_processor = TemplateProcessing(
        "<s> $A </s>", "<s> $A </s> $B </s>", [("<s>", 0), ("</s>", 2)]
    )
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=own.backend_tokenizer, **own.special_tokens_map
    ).save_pretrained(folder)
    return folder


def test_vectors_are_ours(tmp_path):
    names = [fused_run(tmp_path / "mean", "bert", *CONTRASTIVE)]
    names += [fused_run(tmp_path / kind, kind) for kind in ARCHITECTURES]
    names += [tmp_path / "bert/backbone", save_backbone(tmp_path / "other", "megatron-bert")]
    halved = transformers.AutoModelForMaskedLM.from_pretrained(names[-2], dtype=torch.float16)
    names.append(save_backbone(tmp_path / "halved"))
    halved.save_pretrained(names[-1])
    models = list(map(keblm_ray.load, names))
    answers = on_a_colleagues_machine(models, tmp_path)
    for model, theirs in zip(models, answers, strict=True):
        for key in ("library", "model"):
            ours = model.embed(TEXTS)
            np.testing.assert_allclose(theirs[key], ours, atol=1e-4, err_msg=f"{model}, {key}")
    error = np.array(answers[0]["model_int8"]) - answers[0]["model"]
    assert 0 < np.linalg.norm(error) < 0.1 * np.linalg.norm(answers[0]["model"])


def test_labels_and_spans_are_ours(keblm, tmp_path):
    write_tasks(Path())
    fused = fused_run(tmp_path / "fused", "bert")
    others = [save_backbone(tmp_path / x, x) for x in ("roberta", "distilbert", "electra")]
    modern = fused_run(tmp_path / "modern", "modernbert"), tmp_path / "modern/backbone"
    tunings = [("pairs", x, "steps=2") for x in (modern[0], fused, "backbone", *others)]
    taggers = [fused, modern[1], others[0], save_backbone(tmp_path / "xlm", "xlm-roberta")]
    taggers.append(with_modernberts_kind_of_tokenizer(tmp_path / "untrimmed"))
    taggers.append(save_backbone(tmp_path / "cased", vocabulary=CASED))
    corrections = cycle(["span_correction=false", "span_correction=true"])
    tunings += [("tagging", x, f"{next(corrections)} steps=30") for x in taggers]
    models = []
    for number, (task, model, setting) in enumerate(tunings):
        options = "--model", str(model), "--out", f"tuned-{number}", "head_lr=0.03"
        keblm("finetune", f"{task}.yaml", *options, *setting.split())
        models.append(keblm_ray.load(f"tuned-{number}"))

    answers = on_a_colleagues_machine(models, tmp_path)
    rounded, exact = (np.array(answers[0][key]) for key in ("model_int8", "model"))
    assert 0 < np.linalg.norm(rounded - exact) < 0.1 * np.linalg.norm(exact)
    for model, theirs in zip(models, answers, strict=True):
        ours = model.predict(INPUTS[model.task])
        if model.task == "tagging":
            expected = [[(x.start, x.end, x.type, x.text) for x in spans] for spans in ours]
            assert len(theirs["spans"]) == 4  # The pipeline in three ways, and ONNX Runtime.
            fields = itemgetter("start", "end", "entity_group", "word")
            for found in theirs["spans"]:
                assert [list(map(fields, spans)) for spans in found] == expected, model
            assert expected[5][-1][0] > 0.9 * len(INPUTS["tagging"][5]), model
            continue
        graphs = torch.tensor(theirs["model"]).softmax(1).tolist()
        for own, library, graph in zip(ours, theirs["library"], graphs, strict=True):
            assert library[0]["label"] == own.label
            by_label = {each["label"]: each["score"] for each in library}
            assert by_label == pytest.approx(own.probabilities, abs=1e-4)
            assert graph == pytest.approx(list(own.probabilities.values()), abs=1e-4)
            assert np.ptp(graph) > 0.01


def test_a_fused_model_never_loads_without_its_fusion(keblm, tmp_path):
    run = fused_run(tmp_path / "fused", "bert")
    keblm("export", str(run), "--out", "model")
    with pytest.raises(ValueError, match="trust_remote_code=True"):
        transformers.AutoModel.from_pretrained("model", trust_remote_code=False)

    card = Path("model/README.md").read_text()
    assert "import adapters" not in card
    assert "\n## Scores\n" in card
    assert "\n## Sources and terms\n" in card
    assert not any(str(tmp_path).encode() in x.read_bytes() for x in Path("model").glob("*.*"))


def test_a_users_files_are_not_overwritten(keblm):
    for out in ("backbone", "recipe.yaml"):
        assert "is not empty" in keblm("export", "backbone", "--out", out, status=2).err


@pytest.mark.parametrize("file", ["tokenizer.json", "model.safetensors", "onnx/model.onnx"])
def test_a_full_disk_leaves_nothing_that_blocks_the_retry(keblm, file):
    keblm("export", "backbone", "--out", "whole")
    with full_disk(Path("whole", file).stat().st_size - 1):
        error = keblm("export", "backbone", "--out", "model", status=1).err
    assert error.endswith("model could not be written: [Errno 27] File too large\n")
    assert not Path("model").exists()
    keblm("export", "backbone", "--out", "model")
    assert Path("model", file).read_bytes() == Path("whole", file).read_bytes()


def test_a_model_whose_answers_would_change_is_refused(keblm, tmp_path, monkeypatch):
    run = fused_run(tmp_path / "fused", "bert")
    without_fusion = torch.nn.LayerNorm.forward
    monkeypatch.setattr("keblm_ray.export.modeling_keblm.FusedNorm.forward", without_fusion)
    assert "cannot be exported" in keblm("export", str(run), "--out", "model", status=2).err
    assert not Path("model").exists()


def test_onnx_runtimes_telemetry_is_off_before_it_loads():
    program = """
import os, sys
def stop(event, arguments):
    if event == "import" and arguments[0].startswith("onnxruntime"):
        sys.exit(f"switch: {os.environ.get('ORT_DISABLE_TELEMETRY')}")
sys.addaudithook(stop)
import keblm_ray.inference.model, keblm_ray.train.loop, keblm_ray.export.folder"""
    unset = {name: value for name, value in os.environ.items() if not name.startswith("ORT_")}
    done = subprocess.run([sys.executable, "-c", program], env=unset, capture_output=True)
    assert done.stderr.endswith(b"switch: 1\n")
