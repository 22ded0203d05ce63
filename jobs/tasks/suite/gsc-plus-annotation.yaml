# From raw abstracts to phenotypes with ids. GSC+ also marks mentions within mentions.
# `make data` writes the splits.
task: annotation
format: spans
nested: true
dev: ../../../data/tables/gsc-plus/dev.jsonl
test: ../../../data/tables/gsc-plus/test.jsonl
dictionary:
  path: ../../../data/hpo/hp.obo.gz
  scopes: [EXACT, NARROW, BROAD, RELATED]
  under: HP:0000118  # Phenotypic abnormality, without modes of inheritance and modifiers
