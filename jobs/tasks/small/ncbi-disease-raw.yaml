# NCBI-disease as it is published, against the MEDIC that it was annotated with.
task: linking
format: pubtator
train: ../../../data/ncbi-disease/NCBItrainset_corpus.txt*
dev: ../../../data/ncbi-disease/NCBIdevelopset_corpus.txt*
test: ../../../data/ncbi-disease/NCBItestset_corpus.txt*
dictionary: {format: biosyn, path: ../../../data/medic/medic_06Jul2012.txt*}
add_mentions: true
seed: [0, 1, 2]
