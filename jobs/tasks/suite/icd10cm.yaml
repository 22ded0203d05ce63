# ICD-10-CM's inclusion terms, against the names of its diseases. No recipe in jobs/ trains on this
# vocabulary, so it shows whether pretraining does harm next door.
# `make data` writes the tables.
task: linking
format: table
test: ../../../data/tables/icd10cm/terms.csv
dev_share: 0.3
dictionary: ../../../data/tables/icd10cm/names.csv
