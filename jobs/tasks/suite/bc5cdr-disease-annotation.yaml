# From raw abstracts to diseases with ids. The set's chemicals are left out.
task: annotation
format: pubtator
types: [Disease]
dev: ../../../data/bc5cdr/CDR_DevelopmentSet.PubTator.txt*
test: ../../../data/bc5cdr/CDR_TestSet.PubTator.txt*
dictionary: {format: biosyn, path: ../../../data/medic/medic_06Jul2012.txt*}
