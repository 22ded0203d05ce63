# The defaults of the first release, whose runs did not store them. This file never changes.
Recipe: {revision: null, adapters: {}, consolidate: {}, joint: null, reduction_factor: 4, seed: 0,
  device: auto, cpus_per_worker: 0.25}
Holdout: {share: 0.05, limit: 1000, seed: 0}
Weights: {words: 4, pairs: 1, triples: 1}
Ratio: {text: 4, triples: 3}
Source: &source {skip_bad_files: false, licence: null}
BiosynNames: {<<: *source, format: biosyn, namespace: biosyn}
Chebi20: {<<: *source, format: chebi20, namespace: pubchem, min_words: 10}
Ctd: {<<: *source, format: ctd, namespace: ctd}
Hpoa: {<<: *source, format: hpoa, namespace: obo}
MimicNotes: {<<: *source, format: mimic-notes, namespace: mimic, categories: null, placeholders: drop}
Msi: {<<: *source, format: msi, namespace: msi}
Obo: {<<: *source, format: obo, namespace: obo, scopes: [EXACT]}
Pubmed: {<<: *source, format: pubmed, namespace: pubmed}
Table: {<<: *source, format: table, namespace: table, columns: {}}
Text: {<<: *source, format: text, namespace: text, document: line}
TwoColumns: {<<: *source, format: two-column, namespace: table}
Umls: &umls {<<: *source, format: umls, namespace: umls, languages: [ENG], vocabularies: null,
  suppressed: false}
UmlsNames: {<<: *umls, ids: cui}
Optimization: &optimization {epochs: 1, steps: null, lr: null, tiny_lr: 0.002, warmup: 0.06,
  weight_decay: 0, clip: 1, dropout: null, precision: auto}
Objective: &objective {<<: *optimization, sources: null, held_out: {}, workers: null,
  micro_batch_size: null, data_tasks: null, zero: 1, compile: false, activation_checkpointing: false,
  checkpoint_every: 1000, checkpoint_minutes: 5, max_restarts: 3, log_every: 10, score_every: null}
MultiSimilarity: &similarity {alpha: 2, beta: 50, base: 0.5, epsilon: 0.2}
Descriptions: {<<: *objective, objective: descriptions, batch_size: 64, max_length: 128,
  mask_share: 0.15, per_concept: null}
Relations: {<<: *objective, objective: relations, batch_size: 32, max_length: 128, negatives: 8,
  held_out_negatives: 15, margin: 1}
Synonyms: {<<: [*objective, *similarity], objective: synonyms, batch_size: 256, max_length: 25,
  pairs_per_concept: 50, candidates: 50000}
Triples: &triples {<<: *objective, objective: triples, batch_size: 64, max_length: 128}
RelationTokens: {<<: *triples, relation: token}
Consolidation: {<<: *objective, tiny_lr: 0.001, batch_size: 32, max_length: 512, clip: 0,
  mask_share: 0.15, replay: 0.5, replay_batch_size: null, replay_examples: 100000, replay_weight: 10}
Joint: {<<: *objective, tiny_lr: 0.0007, batch_size: 32, max_length: 150, mask_share: 0.15,
  knowledge: null, ratio: {}, weights: {}, pairs: next, sgd_steps: 0, sgd_lr: null}
Queries: {dictionary: null}
Task: &task {<<: *optimization, train: null, dev: null, test: null, tune: all, head_lr: 0.001, seed: 0,
  workers: null, checkpoint_minutes: 5}
Linking: {<<: [*task, *similarity], task: linking, tiny_lr: 0.0005, epochs: 4, batch_size: 64,
  max_length: 25, dictionary: null, add_mentions: false, columns: {}, types: null, pooling: first,
  strip_punctuation: true, expand_abbreviations: true, split_composites: true, positives: 2,
  negatives: 0, easy_epochs: 1}
Pairs: {<<: *task, task: pairs, tiny_lr: 0.0003, epochs: 5, batch_size: 16, max_length: 512, columns: {}}
Tagging: {<<: *task, task: tagging, tiny_lr: 0.0003, epochs: 5, batch_size: 32, max_length: 150,
  types: null, as_type: null, span_correction: false}
