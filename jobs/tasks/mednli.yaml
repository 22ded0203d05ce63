# MedNLI, with the KEBLM paper's grid. The Clinical KB-BERT paper has one point:
# lr=5e-5 batch_size=32 epochs=3 max_length=150 weight_decay=0
task: pairs
format: mednli
train: ../../data/mednli/mli_train_v1.jsonl
dev: ../../data/mednli/mli_dev_v1.jsonl
test: ../../data/mednli/mli_test_v1.jsonl
seed: [0, 1, 2]
lr: [1e-5, 5e-5]
batch_size: [8, 16, 32]
epochs: [10, 25, 50]
weight_decay: [0, 0.01]
