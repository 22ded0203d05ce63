# i2b2 2010, with the Clinical KB-BERT paper's settings. A tenth of the training notes are dev.
task: tagging
format: i2b2-2010
train: ../../data/i2b2-2010/train
test: ../../data/i2b2-2010/test
seed: [0, 1, 2]
lr: 5e-5
batch_size: 32
epochs: 3
max_length: 150
span_correction: true
