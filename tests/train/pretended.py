"""Run as `python -m tests.train.pretended PROJECT`: each kind of step, on a pretended GPU.

It prints what came of each case: where the host waited, or the error.
"""

import json
import sys
import traceback
from functools import partial
from pathlib import Path

from benchmarks.pretended import run_with_shim


def pretraining(stage, counting):
    import torch

    from benchmarks.pretended.device import GPU
    from keblm_ray.train.engine import TrainStep
    from keblm_ray.train.learners import make_learner
    from tests.project import whole_batches

    learner = make_learner(stage, GPU)
    adam = torch.optim.AdamW(learner.weights.values(), fused=True)
    step = TrainStep(learner.weights, adam, stage.objective.precision, clip=1)
    counts = counting.start()
    for part in whole_batches(stage, 0, 2):  # Consolidation's second is a replay.
        step.run([partial(learner.loss, part)], lr=1e-3)
    return counts


def fine_tuning(project, task, counting):
    from keblm_ray.finetuning.commands import _for_training
    from keblm_ray.finetuning.study import Study
    from keblm_ray.finetuning.trial import Tuner
    from keblm_ray.model.loader import SavedModel
    from keblm_ray.runs.metadata import RunMetadata
    from keblm_ray.store import Location

    folder = Location.of(project.folder)
    origin, saved = RunMetadata.at(folder / "none"), SavedModel.from_pretrained(str(project.out))
    grid, corpus = _for_training(folder / f"{task}.yaml", ["steps=2"], origin)
    tuner = Tuner(Study("", grid, saved, corpus, folder / task, origin).trials[0][0], corpus)
    step, counted = tuner.step.run, []

    def counted_step(passes, lr):
        counted.append(counting.start())
        loss = step(passes, lr)
        counting.start()
        return loss

    tuner.step.run = counted_step
    tuner._train_epoch(tuner.fused.encoder())
    return counted[-1]


def inference(project, precision, counting):
    import keblm_ray

    model = keblm_ray.load(project.out, precision=precision)
    assert model.embed(["big kidney", "eye"], pooling="mean").shape == (2, model.width)
    counts = counting.start()
    with model._inference_mode():
        model._encoder.pooled(model._encoder.tokenizer(["big kidney", "eye"], 16), "mean")
    return counts


def faulty(fault, counting):
    import torch

    counts, tensor = counting.start(), torch.ones(3, device="cuda")
    fault(tensor, torch.ones(3))
    return counts


def cases(project):
    from tests.project import CONTRASTIVE, JOINT, Project

    contrastive = Project(project.folder, "contrastive")
    found = {"joint": partial(pretraining, project.stage("joint", JOINT))}
    for name in ("descriptions", "relations", "synonyms", "consolidate"):
        found[name] = partial(pretraining, project.stage(name))
        found[f"contrastive {name}"] = partial(pretraining, contrastive.stage(name, *CONTRASTIVE))
    modern = Project.create(project.folder / "modern", "modernbert")
    for name in ("synonyms", "consolidate"):
        found[f"modernbert {name}"] = partial(pretraining, modern.stage(name))
    found |= {x: partial(fine_tuning, project, x) for x in ("linking", "pairs", "tagging")}
    found |= {f"inference {x}": partial(inference, project, x) for x in ("fp32", "auto")}
    found["misplaced"] = partial(faulty, lambda gpu, host: gpu + host)
    found["waiting"] = partial(faulty, lambda gpu, host: gpu.sum().item())
    return found


def main():
    from benchmarks.pretended.device import HOPPER, TURING, pretending
    from tests.project import Project

    outcomes = {}
    for name, case in cases(Project(Path(sys.argv[1]))).items():
        for card, capability in (("H100", HOPPER), ("T4", TURING)):
            try:
                with pretending(capability) as counting:
                    counts = case(counting)
                outcome = {"operators": counts.operators, "waits": counts.waits}
            except Exception:
                outcome = {"error": traceback.format_exc()}
            outcomes[f"{name} on {card}"] = outcome
    print(json.dumps(outcomes))


if __name__ == "__main__":
    run_with_shim(main)
