"""Trains a stage, with a loop, a step, checkpoints and learners. None of it needs Ray."""
