# Phenotypes in abstracts. GSC+ has no training split.
# `make data` writes the tables.
task: linking
format: table
dev: ../../../data/tables/gsc-plus/dev.csv
test: ../../../data/tables/gsc-plus/test.csv
dictionary: {path: ../../../data/hpo/hp.obo.gz, scopes: [EXACT, NARROW, BROAD, RELATED]}
