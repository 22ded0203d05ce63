"""The model folder's README."""

from keblm_ray.metrics import gains
from keblm_ray.model.manifest import Manifest
from keblm_ray.stage import Figures

WITH_ADAPTERS = """\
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

JOINT = """\
---
library_name: transformers
{base_model}---

# {backbone}, jointly pretrained

The whole model, trained on {sources} with keblm-ray. `manifest.json` lists the sources, and the
token of each relation.

| Held-out metric | Backbone | This model |
| --- | --- | --- |
{scores}

```python
from transformers import AutoModel, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained("model")
model = AutoModel.from_pretrained("model")
```
"""


def model_card(manifest: Manifest, figures: Figures) -> str:
    rows = gains(figures)
    return (JOINT if manifest.joint else WITH_ADAPTERS).format(
        base_model=f"base_model: {manifest.backbone}\n" if manifest.revision else "",
        backbone=manifest.backbone,
        adapters=", ".join(manifest.adapters),
        sources=", ".join(manifest.sources),
        scores="\n".join(f"| `{row.metric}` | {row.before} | {row.after} |" for row in rows),
    )
