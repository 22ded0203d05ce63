"""A user's program: it runs the lines in the docs, with keblm_ray made impossible to import.

python stock_reload.py DOCS_PAGE BATCHES OUTPUT, in a run's folder
"""

import re
import sys
from pathlib import Path

import torch

sys.modules["keblm_ray"] = None
page, batches, output = map(Path, sys.argv[1:])
blocks = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
encoder_lines, masked_lm_lines = (block for block in blocks if "load_adapter_fusion" in block)
texts = torch.load(batches, weights_only=True)

names = {}
exec(encoder_lines, names)
hidden = torch.cat([names["model"](ids[None]).last_hidden_state[0] for ids in texts])
ids = names["tokenizer"]("Enlarged renal").input_ids

exec(masked_lm_lines, names)
logits = torch.cat([names["model"](ids[None]).logits[0] for ids in texts])
torch.save({"hidden": hidden, "logits": logits, "ids": ids}, output)
