# BC5CDR's diseases as they are published, against the MEDIC that BioSyn uses.
task: linking
format: pubtator
types: [Disease]
train: ../../../data/bc5cdr/CDR_TrainingSet.PubTator.txt*
dev: ../../../data/bc5cdr/CDR_DevelopmentSet.PubTator.txt*
test: ../../../data/bc5cdr/CDR_TestSet.PubTator.txt*
dictionary: {format: biosyn, path: ../../../data/medic/medic_06Jul2012.txt*}
add_mentions: true
seed: [0, 1, 2]
