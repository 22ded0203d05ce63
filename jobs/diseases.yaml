# The best annotator that we know for MEDIC's diseases, on two CPU cores and with no labels.
# `make data` gets its files. docs/results.md has the scores.
backbone: sentence-transformers/all-MiniLM-L6-v2
sources:
  medic: {format: ctd, path: ../data/medic/CTD_diseases.tsv.gz}
  corpus: {format: table, path: ../data/tables/corpus.jsonl}
adapters:
  mentions: {objective: mentions, steps: 500}
