# The demo of the first release. A run that began with it keeps it, so this file never changes.
backbone: google/bert_uncased_L-2_H-128_A-2
sources:
  hpo: {format: obo, path: hp.obo}
  annotations: {format: hpoa, path: phenotype.hpoa}
adapters:
  descriptions:
    objective: descriptions
    sources: [hpo]
    batch_size: 32
    steps: 200
    score_every: 50
    # In a few hundred steps, higher rates than the default and no dropout score better.
    lr: 6e-3
    dropout: 0
  relations:
    objective: relations
    sources: [hpo, annotations]
    batch_size: 16
    steps: 300
    score_every: 100
    lr: 6e-3
    dropout: 0
  synonyms:
    objective: synonyms
    sources: [hpo]
    batch_size: 128
    steps: 600
    score_every: 150
    lr: 8e-3
    dropout: 0
consolidate:
  sources: [hpo]
  batch_size: 24
  replay_batch_size: 64
  steps: 360
  score_every: 120
  max_length: 128
  dropout: 0
