# How related doctors find two concepts from health records. It is published as one file.
task: similarity
test: ../../../data/relatedness/EHR-RelB.tsv
dev_share: 0.3
columns: {text1: snomed_label_1, text2: snomed_label_2, rating: mean_rating}
