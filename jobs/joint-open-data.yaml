# Joint pretraining on PubMed and the Human Phenotype Ontology, on BERT-tiny: minutes on a laptop.
backbone: google/bert_uncased_L-2_H-128_A-2
sources:
  pubmed: {format: pubmed, path: ../data/pubmed}
  hpo: {format: obo, path: ../data/hpo}
joint:
  text: [pubmed]
  knowledge: [hpo]
  steps: 1000
