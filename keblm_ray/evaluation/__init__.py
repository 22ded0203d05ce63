"""Scores models on tasks, compares them, and tells a gain from noise."""
