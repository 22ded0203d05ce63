# The best recipe that we know for a linker on two CPU cores: MiniLM, with open ontologies of
# diseases and symptoms. docs/results.md has its time and its scores.
backbone: sentence-transformers/all-MiniLM-L6-v2
sources:
  medic: {format: ctd, path: ../data/medic/CTD_diseases.tsv.gz}
  hpo: {format: obo, path: ../data/hpo}
  doid: {format: obo, path: ../data/doid/doid.obo.gz}
  mondo:
    format: table
    path: ../data/mondo/mondo.json.gz
    columns: {concept_id: id, name: [name, synonyms], head_id: id, tail_id: relations.is_a}
    relations: {relations.is_a: is a}
  indications: {format: msi, path: ../data/msi/drug_indication_df.tsv}
evaluate: [tasks/suite]
adapters:
  synonyms:
    objective: synonyms
    sources: [medic, hpo, doid, mondo]
    steps: 300
    candidates: 4000
    held_out: &few {share: 0.02, limit: 500}
  descriptions: {objective: descriptions, steps: 80, held_out: *few}
  relations: {objective: relations, steps: 160, held_out: *few}
consolidate:
  sources: [hpo]
  batch_size: 8
  held_out: {limit: 100}
