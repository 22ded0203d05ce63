# A short sweep of BERT-base's rate, around the default. Compare the adapters' columns in the scores.
backbone: google-bert/bert-base-uncased
sources:
  hpo: {format: obo, path: ../../data/hpo}
evaluate:
  - ../../jobs/tasks/suite/askapatient.yaml
  - ../../jobs/tasks/suite/psytar.yaml
adapters:
  third: &sweep
    objective: synonyms
    lr: 1.3e-4
    steps: 40
    batch_size: 32
    candidates: 500
    held_out: {limit: 200}
  default: {<<: *sweep, lr: null}
  triple: {<<: *sweep, lr: 1.3e-3}
  tenfold: {<<: *sweep, lr: 4.1e-3}
consolidate: {fusion: mean, batch_size: 2, held_out: {limit: 10}}
