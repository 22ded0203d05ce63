# Each target reproduces one row of the README's tables, and resumes if it is run again.
# docs/results.md says how long they take. With SPLIT=dev, they leave the test sets alone.

SPLIT ?= test
ROWS := runs/reproduce
SEEDS := 0 1
ANNOTATORS = $(BIN)/python -m benchmarks.annotators --split $(SPLIT) --timed-documents 0
MEANS = $(BIN)/python -m benchmarks.linking.means --split $(SPLIT) --out $(ROWS)/means

# $(call train,RECIPE,SEEDS,OVERRIDES) runs jobs/RECIPE.yaml with each seed.
train = for seed in $(2); do \
	  $(BIN)/keblm run jobs/$(1).yaml seed=$$seed $(3) --out $(ROWS)/$(1)-$$seed || exit; done
runs = $(SEEDS:%=$(ROWS)/$(1)-%)

.PHONY: $(addprefix reproduce-,annotator matcher medcat gilda fasthpocr tfidf minilm sentence-transformers linker)

reproduce-annotator: data
	$(call train,diseases,$(SEEDS))
	$(call train,phenotypes,$(SEEDS))
	$(ANNOTATORS) --diseases $(call runs,diseases) --phenotypes $(call runs,phenotypes) --peers

reproduce-matcher: data
	$(ANNOTATORS) --peers

reproduce-medcat: data
	$(ANNOTATORS) --peers medcat-spacy

reproduce-gilda: data
	$(ANNOTATORS) --peers gilda

reproduce-fasthpocr: data
	$(ANNOTATORS) --peers fasthpocr --sets gsc-plus

reproduce-tfidf: data
	$(MEANS)

reproduce-minilm: data
	$(MEANS) sentence-transformers/all-MiniLM-L6-v2

# It trains on the pairs of our first seed, and for as long as that took.
reproduce-sentence-transformers: data
	$(call train,linker,0,'evaluate=[]')
	test -e $(ROWS)/rival/modules.json || $(BIN)/python -m benchmarks.linking.rival $(ROWS)/linker-0 $(ROWS)/rival
	$(MEANS) $(ROWS)/rival

reproduce-linker: data
	$(call train,linker,$(SEEDS),'evaluate=[]')
	$(MEANS) $(call runs,linker)
