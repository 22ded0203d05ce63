"""Trains a model on a user's task, over a grid of trials, and tests what it gained."""
