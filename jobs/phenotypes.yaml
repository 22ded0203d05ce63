# The best annotator that we know for HPO's phenotypes, on two CPU cores and with no labels.
# `make data` gets its files. docs/results.md has the scores.
backbone: sentence-transformers/all-MiniLM-L6-v2
sources:
  hpo:
    format: obo
    path: ../data/hpo/hp.obo.gz
    scopes: [EXACT, NARROW, BROAD, RELATED]
    under: ["HP:0000118"]  # Phenotypic abnormality, without modes of inheritance and modifiers
  corpus: {format: table, path: ../data/tables/corpus.jsonl}
adapters:
  mentions: {objective: mentions, steps: 500}
