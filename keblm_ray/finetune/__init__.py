"""Training a model on a user's task: grids, trials, ablations and significance."""
