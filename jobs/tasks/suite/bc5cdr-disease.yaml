# Diseases in abstracts, as BioSyn preprocessed them. A dictionary has earlier splits' mentions.
task: linking
format: biosyn
dev:
  path: ../../../data/biosyn/bc5cdr-disease/processed_dev
  dictionary: ../../../data/biosyn/bc5cdr-disease/dev_dictionary.txt
test:
  path: ../../../data/biosyn/bc5cdr-disease/processed_test
  dictionary: ../../../data/biosyn/bc5cdr-disease/test_dictionary.txt
