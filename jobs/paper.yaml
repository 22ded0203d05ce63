# The KEBLM paper's pretraining, sized for a node with eight GPUs. docs/data.md says where the files
# come from. For SciBERT:
#
#   keblm run jobs/paper.yaml backbone=allenai/scibert_scivocab_uncased
#
# The paper gives the data, the adapters and the losses. It gives no batch sizes, rates or epochs:
# those of the synonyms are SapBERT's, and the others are our defaults, untuned at this size.
backbone: dmis-lab/biobert-base-cased-v1.2
reduction_factor: 4
sources:
  umls: {format: umls, path: ../data/umls/META}
  pubchem: {format: chebi20, path: ../data/pubchem}
  msi: {format: msi, path: ../data/msi}
  pubmed: {format: pubmed, path: ../data/pubmed}
adapters:
  descriptions:
    objective: descriptions
    sources: [umls, pubchem]
    # The paper has 130 million. `keblm plan` shows how many this gives from your release.
    per_concept: 48
    batch_size: 3072
    held_out: &few {share: 0.005}
  relations:
    objective: relations
    sources: [msi]
    batch_size: 128
    held_out: *few
  synonyms:
    objective: synonyms
    sources: [umls]
    batch_size: 256
    lr: 5e-5
    held_out: *few
consolidate:
  sources: [pubmed]
  batch_size: 512
  micro_batch_size: 64
  replay: 0
