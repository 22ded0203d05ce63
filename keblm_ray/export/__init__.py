"""Writes a model as a folder that runs without this package, for `keblm export`."""

import os

# ONNX Runtime otherwise reports to Microsoft. It reads this when it is imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
