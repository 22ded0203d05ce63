# Patients' own words for psychiatric symptoms. It is published without a dev split.
task: linking
format: table
train: ../../../data/psytar/train.txt
test: ../../../data/psytar/test.txt
dev_share: 0.3
columns: {concept_id: 1, mention: 2}
dictionary: ../../../data/psytar/standard.txt
