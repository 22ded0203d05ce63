"""How well and how fast we link, beside what a user might install in our place."""
