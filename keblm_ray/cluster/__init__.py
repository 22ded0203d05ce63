"""Connects to Ray, shares out its capacity, and runs worker groups and tasks on it."""
