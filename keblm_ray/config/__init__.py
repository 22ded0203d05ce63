"""Defines typed settings, reads them from YAML and overrides, and finds plugins by name."""
