# Patients' own words for psychiatric symptoms. `python -m benchmarks.linking.tables data` writes
# the tables.
task: linking
format: table
train: ../../../data/tables/psytar/train.csv
test: ../../../data/tables/psytar/test.csv
dictionary: ../../../data/tables/psytar/names.csv
add_mentions: true
