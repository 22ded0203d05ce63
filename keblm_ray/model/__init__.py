"""Loads, runs and saves a backbone with its adapters, without padding, Ray or DeepSpeed."""
