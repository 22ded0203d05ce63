# MiniLM with a synonym adapter for diseases: 48 minutes on two CPU cores. docs/results.md has its
# scores beside plain MiniLM's.
# bf16 pays on a GPU, or on a CPU with AVX512-BF16 or AMX. Elsewhere, leave `precision` out.
backbone: sentence-transformers/all-MiniLM-L6-v2
sources:
  medic: {format: ctd, path: ../data/medic/CTD_diseases.tsv.gz}
  hpo: {format: obo, path: ../data/hpo}
adapters:
  synonyms:
    objective: synonyms
    steps: 1200
    lr: 1.5e-3
    dropout: 0
    precision: bf16
    held_out: {share: 0.02}
    candidates: 15000
consolidate:  # One adapter leaves the fusion little to learn.
  steps: 100
  replay: 0.9
  batch_size: 16
  replay_batch_size: 128
  max_length: 128
  dropout: 0
  precision: bf16
  held_out: {share: 0.02}
