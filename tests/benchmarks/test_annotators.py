from benchmarks.annotators.corpus import without_labelled


def test_a_labelled_document_leaves_the_corpus_by_its_id_or_its_text():
    words = [f"word{number}" for number in range(40)]
    labelled = [("1", " ".join(words)), ("2", "A short note.")]
    corpus = {
        "1": "A later version with other words.",
        "copy": f"Another title. {', '.join(words[10:23]).upper()}!",
        "short copy": "a short  note",
        "alike": " ".join(words[10:22]),
        "3": "A short note of something else.",
    }
    assert [id for id, _ in without_labelled(corpus.items(), labelled)] == ["alike", "3"]
