"""These modules turn files into tables, tables into examples, and examples into batches."""
