# Knowledge that anyone may download, on BERT-tiny, by the KEBLM paper's losses: minutes on a laptop.
# docs/data.md says where the files come from, and on what terms.
backbone: google/bert_uncased_L-2_H-128_A-2
method: keblm
sources:
  medic: {format: ctd, path: ../data/medic/CTD_diseases.tsv.gz}
  hpo: {format: obo, path: ../data/hpo}
  annotations: {format: hpoa, path: ../data/hpo}
  msi: {format: msi, path: ../data/msi}
  chebi20: {format: chebi20, path: ../data/chebi20}
  pubmed: {format: pubmed, path: ../data/pubmed}
adapters:
  descriptions:
    objective: descriptions
    sources: [medic, hpo, msi, chebi20]
    per_concept: 3
    batch_size: 32
    steps: 400
    lr: 6e-3
    dropout: 0
  relations:
    objective: relations
    sources: [medic, hpo, annotations, msi]
    batch_size: 16
    steps: 600
    lr: 6e-3
    dropout: 0
  synonyms:
    objective: synonyms
    sources: [medic, hpo]
    batch_size: 128
    steps: 1000
    lr: 8e-3
    dropout: 0
consolidate:
  sources: [pubmed]
  batch_size: 16
  replay_batch_size: 64
  steps: 480
  max_length: 192
  dropout: 0
