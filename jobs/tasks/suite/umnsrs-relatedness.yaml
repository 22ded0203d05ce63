# How related medical residents find two terms, many of them drugs. It is published as one file.
task: similarity
test: ../../../data/relatedness/umnsrs-rel.txt
dev_share: 0.3
columns: {text1: 1, text2: 2, rating: 3}
