# NCBI-disease as BioSyn preprocessed it, with the default settings.
task: linking
format: biosyn
train:
  path: ../../../data/biosyn/ncbi-disease/processed_train
  dictionary: ../../../data/biosyn/ncbi-disease/train_dictionary.txt
dev:
  path: ../../../data/biosyn/ncbi-disease/processed_dev
  dictionary: ../../../data/biosyn/ncbi-disease/dev_dictionary.txt
test:
  path: ../../../data/biosyn/ncbi-disease/processed_test
  dictionary: ../../../data/biosyn/ncbi-disease/test_dictionary.txt
seed: [0, 1, 2]
