"""Measures the accuracy and speed of linking, beside other linkers that a user might install."""
