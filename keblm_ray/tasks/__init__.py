"""Downstream tasks: their files, their losses and metrics, and fine-tuning on them."""
