"""The training loop, with its step, its checkpoints and the models that it trains. No Ray."""
