"""Runs a trained model on texts. Only `ray_inference.py` uses Ray, and only for `--corpus`."""
