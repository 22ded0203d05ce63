# Finding NCBI-disease's mentions, in the files of Crichton et al. (2017), with the default settings.
task: tagging
format: conll
train: ../../../data/ner/NCBI-disease-IOB/train.tsv*
dev: ../../../data/ner/NCBI-disease-IOB/devel.tsv*
test: ../../../data/ner/NCBI-disease-IOB/test.tsv*
seed: [0, 1, 2]
