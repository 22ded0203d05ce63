"""What the commands show. Results go to standard output, and all else to standard error."""
