# Clinical KB-ALBERT (Hao, Zhu and Paschalidis 2020), which is clinical-kb-bert.yaml on ALBERT.
#
# The paper does not say which version of xxlarge it used, or the rate of its SGD, which here is
# Adam's. For the task that ALBERT was first trained on, add joint.pairs=order.
backbone: albert/albert-xxlarge-v2
sources:
  notes: {format: mimic-notes, path: ../data/mimic-iii}
  umls: {format: umls, path: ../data/umls/META}
joint:
  text: [notes]
  knowledge: [umls]
  weights: {words: 4, pairs: 1, triples: 1}
  ratio: {text: 4, triples: 3}
  batch_size: 16
  max_length: 128
  lr: 2e-5
  sgd_steps: 10000
  epochs: 1
  pairs: next
  mask_share: 0.15
  sgd_lr: null
  warmup: 0.06
  weight_decay: 0
  clip: 1
  dropout: null
  workers: [1, 4]
  zero: 2
  activation_checkpointing: true
  checkpoint_every: 10000
