# Finding NCBI-disease's mentions in its abstracts as they are published, for `keblm annotate`.
task: tagging
format: pubtator
as_type: Disease
train: ../../../data/ncbi-disease/NCBItrainset_corpus.txt*
dev: ../../../data/ncbi-disease/NCBIdevelopset_corpus.txt*
test: ../../../data/ncbi-disease/NCBItestset_corpus.txt*
