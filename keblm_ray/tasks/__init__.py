"""Each downstream task has one file, with its examples, loss and metrics.

This file imports nothing, so that the readers in `formats/` can be used without torch.
"""
