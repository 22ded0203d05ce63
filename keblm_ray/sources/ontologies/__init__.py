"""These modules read the three forms in which ontologies are released, as the same terms."""
