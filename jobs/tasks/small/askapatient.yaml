# Patients' own words for side effects. `python -m benchmarks.linking.tables data` writes the tables.
task: linking
format: table
train: ../../../data/tables/askapatient/train.csv
dev: ../../../data/tables/askapatient/dev.csv
test: ../../../data/tables/askapatient/test.csv
dictionary: ../../../data/tables/askapatient/names.csv
add_mentions: true
