# BC5CDR-chemical as BioSyn preprocessed it, with the KEBLM paper's grid.
task: linking
format: biosyn
train:
  path: ../../data/biosyn/bc5cdr-chemical/processed_train
  dictionary: ../../data/biosyn/bc5cdr-chemical/train_dictionary.txt
dev:
  path: ../../data/biosyn/bc5cdr-chemical/processed_dev
  dictionary: ../../data/biosyn/bc5cdr-chemical/dev_dictionary.txt
test:
  path: ../../data/biosyn/bc5cdr-chemical/processed_test
  dictionary: ../../data/biosyn/bc5cdr-chemical/test_dictionary.txt
seed: [0, 1, 2]
lr: [1e-5, 5e-5]
batch_size: [64, 128]
epochs: [25, 50]
negatives: 4
pooling: first
ngram_weight: 0
