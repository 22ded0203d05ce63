"""Plans a recipe's stages, sees them through, and publishes the result."""
