"""Runs the lines of exported folders' cards, and then gives their objects other texts.

It reads and prints JSON, since it runs in another environment.
"""

import json
import re
import sys
from contextlib import chdir, redirect_stdout
from pathlib import Path

sys.modules.update(adapters=None, keblm_ray=None, sentencex=None)


def answers(task, inputs):
    names, spans = {}, []
    for program in re.findall(r"```python\n(.*?)```", Path("model/README.md").read_text(), re.S):
        own = {}  # Each block must run by itself.
        exec(program, own)
        names |= own
        if task == "tagging":
            spans.append([own["tag"](text) for text in inputs])
            if hasattr(own["tag"], "model"):
                spans += [own["tag"](inputs), own["tag"](inputs, batch_size=2)]
    if task == "tagging":
        return {"spans": spans}
    parts = zip(*inputs, strict=True) if task == "pairs" else [inputs]
    tokens = names["tokenizer"](*map(list, parts), padding=True, truncation=True)
    found = {}
    for file in Path("model/onnx").iterdir():
        session = names["onnxruntime"].InferenceSession(file)
        found[file.stem] = session.run(None, dict(tokens))[-1].tolist()
    if task == "pairs":
        pairs = [{"text": first, "text_pair": second} for first, second in inputs]
        found["library"] = names["classify"](pairs, top_k=None)
    else:
        found["library"] = names["model"].encode(inputs).tolist()
    return found


if __name__ == "__main__":
    import transformers

    found = {"transformers": transformers.__version__}
    for folder, (task, inputs) in json.load(sys.stdin).items():
        with chdir(folder), redirect_stdout(sys.stderr):
            found[folder] = answers(task, inputs)
    json.dump(found, sys.stdout, default=float)
