"""Finding the concept that a mention means, among the names of a dictionary."""
