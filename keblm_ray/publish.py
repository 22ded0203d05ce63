"""Assembling `model/` from the finished stages. It loads with stock `adapters`."""

from pathlib import Path, PurePosixPath

from keblm_ray.metrics import gains
from keblm_ray.model.manifest import AdapterEntry, Manifest, SourceEntry, holds, replacing
from keblm_ray.plan import Plan
from keblm_ray.storage import Location

CARD = """\
---
library_name: adapters
{base_model}---

# {backbone}, with knowledge adapters

A frozen backbone, knowledge adapters ({adapters}) and their fusion, trained with keblm-ray.
`manifest.json` lists the sources.

| Held-out metric | Backbone | This model |
| --- | --- | --- |
{scores}

```python
import json
from pathlib import Path

import adapters
from transformers import AutoModel, AutoTokenizer

folder = Path("model")
manifest = json.loads((folder / "manifest.json").read_text())
backbone = manifest["backbone"] if manifest["revision"] else folder / "backbone"

tokenizer = AutoTokenizer.from_pretrained(folder / "tokenizer")
model = AutoModel.from_pretrained(backbone, revision=manifest["revision"])
adapters.init(model)
for name in manifest["adapters"]:
    model.load_adapter(str(folder / "adapters" / name), use_safetensors=True)
model.load_adapter_fusion(str(folder / "fusion"), use_safetensors=True, set_active=True)
model.eval()
```
"""


def publish_model(plan: Plan) -> None:
    if not holds(plan.run.model, manifest := _manifest(plan)):
        with replacing(plan.run.model, manifest) as draft:
            _assemble(plan, manifest, draft)


def _assemble(plan: Plan, manifest: Manifest, folder: Location) -> None:
    from keblm_ray.model.loading import export_backbone, load_tokenizer

    backbone = plan.consolidation.backbone
    for stage in plan.stages:
        stage.weights.copy_to(folder / ("fusion" if stage.adapters else f"adapters/{stage.name}"))
        if stage.head_file.exists():
            (folder / f"heads/{stage.name}.safetensors").write_bytes(stage.head_file.read_bytes())
    tokenizer = load_tokenizer(backbone.name, backbone.revision)
    with (folder / "tokenizer").uploading() as local:
        tokenizer.save_pretrained(local)
    if backbone.revision is None:
        with (folder / "backbone").uploading() as local:
            export_backbone(Path(backbone.name), local)
            tokenizer.save_pretrained(local)
    (folder / "README.md").write_bytes(_card(plan, manifest).encode())


def _manifest(plan: Plan) -> Manifest:
    backbone, recipe = plan.consolidation.backbone, plan.recipe
    used = {
        source
        for stage in recipe.stages
        for source in recipe.sources_of(stage) + recipe.namers_of(stage)
    }
    return Manifest(
        fingerprint=plan.consolidation.fingerprint,
        backbone=backbone.name if backbone.revision else Path(backbone.name).name,
        revision=backbone.revision,
        adapters={
            stage.name: AdapterEntry(**stage.objective.model_dump()) for stage in plan.adapters
        },
        sources={
            name: SourceEntry(
                format=each.source.format,
                path=PurePosixPath(each.source.path.partition("?")[0]).name,
                files=len(each.files),
                fingerprint=each.folder.name,
            )
            for name, each in plan.tables.items()
            if name in used
        },
    )


def _card(plan: Plan, manifest: Manifest) -> str:
    rows = gains(plan.consolidation.result())
    return CARD.format(
        base_model=f"base_model: {manifest.backbone}\n" if manifest.revision else "",
        backbone=manifest.backbone,
        adapters=", ".join(manifest.adapters),
        scores="\n".join(f"| `{row.metric}` | {row.before} | {row.after} |" for row in rows),
    )
