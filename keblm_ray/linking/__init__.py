"""Entity linking: finds the concept that a mention means, among the names of a dictionary."""
