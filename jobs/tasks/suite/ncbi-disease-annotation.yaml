# From raw abstracts to diseases with ids, against the MEDIC that the set was annotated with.
task: annotation
format: pubtator
dev: ../../../data/ncbi-disease/NCBIdevelopset_corpus.txt*
test: ../../../data/ncbi-disease/NCBItestset_corpus.txt*
dictionary: {format: biosyn, path: ../../../data/medic/medic_06Jul2012.txt*}
