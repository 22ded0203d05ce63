"""Scoring models on tasks without fine-tuning, and telling a gain from noise."""
