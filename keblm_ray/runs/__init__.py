"""Defines a run and what it stores. It is not called `run`, which is the public function."""
