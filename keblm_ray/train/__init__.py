"""The one worker loop: what it trains, its DeepSpeed engine, and its checkpoints. No Ray."""
