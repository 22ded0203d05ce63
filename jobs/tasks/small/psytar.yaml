# Patients' own words for psychiatric symptoms.
task: linking
format: table
train: ../../../data/psytar/train.txt
test: ../../../data/psytar/test.txt
columns: {concept_id: 1, mention: 2}
dictionary: ../../../data/psytar/standard.txt
add_mentions: true
