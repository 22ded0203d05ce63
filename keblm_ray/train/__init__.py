"""The one worker loop, what it trains, and the Ray Train groups that run it."""
