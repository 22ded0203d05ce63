# PubMedQA, with the default settings. Of the 500 questions that are not test, 50 are dev.
task: pairs
format: pubmedqa
train: ../../../data/pubmedqa
test: ../../../data/pubmedqa
seed: [0, 1, 2]
