# BC5CDR-disease as BioSyn preprocessed it, with the default settings.
task: linking
format: biosyn
train:
  path: ../../../data/biosyn/bc5cdr-disease/processed_train
  dictionary: ../../../data/biosyn/bc5cdr-disease/train_dictionary.txt
dev:
  path: ../../../data/biosyn/bc5cdr-disease/processed_dev
  dictionary: ../../../data/biosyn/bc5cdr-disease/dev_dictionary.txt
test:
  path: ../../../data/biosyn/bc5cdr-disease/processed_test
  dictionary: ../../../data/biosyn/bc5cdr-disease/test_dictionary.txt
seed: [0, 1, 2]
