"""Defines the objectives that a stage can train on.

`base.py` has the interface, `losses.py` the losses, and `presets.py` the table of which loss each
`method` gives each objective. Every kind of knowledge has one file, with all of its losses.

These modules import torch but not transformers, because Ray Data's tasks import them too.
"""
