# Clinical KB-BERT (Hao, Zhu and Paschalidis 2020). docs/data.md says where the files come from.
#
# The paper gives the data, the loss, the ratio, the rate, the batch and the length. It gives no
# number of steps and no schedule: one pass over the notes is our choice. Its UMLS is 2019AA.
backbone: dmis-lab/biobert-base-cased-v1.2
sources:
  notes: {format: mimic-notes, path: ../data/mimic-iii}
  umls: {format: umls, path: ../data/umls/META}
joint:
  text: [notes]
  knowledge: [umls]
  weights: {words: 4, pairs: 1, triples: 1}
  ratio: {text: 4, triples: 3}
  batch_size: 32
  max_length: 150
  lr: 5e-5
  epochs: 1
  pairs: next
  mask_share: 0.15
  sgd_steps: 0
  warmup: 0.06
  weight_decay: 0
  clip: 1
  dropout: null
  workers: 1
  checkpoint_every: 10000
