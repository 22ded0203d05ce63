"""From files to tables, from tables to examples, and from examples to batches."""
