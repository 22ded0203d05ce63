# Diseases in abstracts, as BioSyn preprocessed them. A dictionary has earlier splits' mentions.
task: linking
format: biosyn
dev:
  path: ../../../data/biosyn/ncbi-disease/processed_dev
  dictionary: ../../../data/biosyn/ncbi-disease/dev_dictionary.txt
test:
  path: ../../../data/biosyn/ncbi-disease/processed_test
  dictionary: ../../../data/biosyn/ncbi-disease/test_dictionary.txt
