# Patients' own words for side effects. Each row is an id, its name and a mention.
task: linking
format: table
dev: ../../../data/askapatient/AskAPatient.fold-0.validation.txt
test: ../../../data/askapatient/AskAPatient.fold-0.test.txt
columns: {concept_id: 1, mention: 3}
encoding: latin-1
dictionary:
  path: ../../../data/askapatient/askapatient.json
  columns: {concept_id: key, name: value.2}
