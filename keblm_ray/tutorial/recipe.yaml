backbone: google/bert_uncased_L-2_H-128_A-2
sources:
  names: {format: table, path: names.csv}
  definitions: {format: table, path: definitions.csv}
  relations: {format: table, path: relations.csv}
  corpus: {format: text, path: corpus.txt}
adapters:
  descriptions: {objective: descriptions, batch_size: 8, epochs: 5}
  relations: {objective: relations, batch_size: 8, epochs: 5}
  synonyms: {objective: synonyms, batch_size: 32, epochs: 20}
consolidate: {batch_size: 8, epochs: 3}
