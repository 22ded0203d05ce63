"""From a recipe to a model: plan the stages, see them through, and publish the result."""
