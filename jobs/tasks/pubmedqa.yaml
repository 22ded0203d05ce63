# PubMedQA, with the KEBLM paper's grid. Of the 500 questions that are not test, 50 are dev.
task: pairs
format: pubmedqa
train: ../../data/pubmedqa
test: ../../data/pubmedqa
seed: [0, 1, 2]
lr: [1e-5, 5e-5]
batch_size: [8, 16, 32]
epochs: [10, 25, 50]
weight_decay: [0, 0.01]
