"""Defines the Python functions that do what a command does, and what they return."""
