"""The three forms in which ontologies are released. Each gives the same terms."""
