"""Measures speed and memory against baselines. See docs/performance.md for the method."""
