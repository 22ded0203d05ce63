# COMETA's stratified split and general ids, with the KEBLM paper's grid. From UMLS, this format
# takes the names and codes of SNOMED CT.
task: linking
format: cometa
train: ../../data/cometa/train.csv
dev: ../../data/cometa/dev.csv
test: ../../data/cometa/test.csv
dictionary: ../../data/umls/META
seed: [0, 1, 2]
lr: [1e-5, 5e-5]
batch_size: [64, 128]
epochs: [25, 50]
negatives: 4
pooling: first
ngram_weight: 0
