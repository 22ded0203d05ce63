"""Columns of any kind go in, and lists come out that become DataFrames and draw themselves."""

import copy
import csv
import json
import logging
from dataclasses import asdict
from types import SimpleNamespace

import lxml.html
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import keblm_ray
from keblm_ray.inference import notebook
from keblm_ray.report import documents
from tests.project import Project
from tests.tasks.corpora import write_tasks

TEXTS = ["No big kidney. A sore eye.", None, "fine", "bent nose"]
FILLED = [text or "" for text in TEXTS]
INDEX = pd.Index([40, 10, 10, 20], name="visit")
COLUMNS = [
    lambda: iter(TEXTS),
    lambda: [text or float("nan") for text in TEXTS],
    lambda: tuple(text or pd.NaT for text in TEXTS),
    lambda: pd.Series(TEXTS, dtype="category"),
    lambda: pd.Series(TEXTS, dtype="string"),
    lambda: pd.Series(TEXTS, dtype=pd.ArrowDtype(pa.string())),
    lambda: pd.Index(TEXTS),
    lambda: np.array(TEXTS),
    lambda: np.ma.masked_equal(np.array([text or "?" for text in TEXTS]), "?"),
    lambda: np.array(TEXTS, np.dtypes.StringDType(na_object=None)),
    lambda: pa.array(TEXTS).dictionary_encode(),
    lambda: pa.chunked_array([TEXTS[:1], TEXTS[1:]]),
]


@pytest.fixture(scope="module")
def ours(tmp_path_factory):
    write_tasks(folder := Project.create(tmp_path_factory.mktemp("results")).folder)
    tuned = {
        task: keblm_ray.finetune(folder / f"{task}.yaml", folder / "backbone", out=folder / task)
        for task in ("tagging", "pairs")
    }
    models = {task: keblm_ray.load(tuned[task]) for task in tuned}
    model = keblm_ray.load(folder / "backbone")
    return SimpleNamespace(model=model, names=folder / "terms.obo", folder=folder, **models)


def test_every_kind_of_column_gives_the_answers_of_a_list(ours):
    calls = [
        lambda texts: ours.model.embed(texts).tolist(),
        lambda texts: ours.model.link(texts, ours.names),
        lambda texts: ours.model.decide(texts, ours.names),
        lambda texts: ours.model.annotate(texts, dictionary=ours.names),
        lambda texts: ours.model.annotate(texts, ours.tagging, ours.names),
        ours.tagging.predict,
    ]
    for call in calls:
        expected = call(FILLED)
        assert [call(column()) for column in COLUMNS] == [expected] * len(COLUMNS)
    for call in calls[1:]:
        frame = call(pd.Series(TEXTS, INDEX)).to_frame()
        assert frame.index.unique().equals(INDEX.unique())
        empty = call(pd.Series([], dtype=str)).to_frame()
        assert (len(empty), empty.dtypes.to_dict()) == (0, frame.dtypes.to_dict())


def test_links_have_a_row_for_each_mention(ours):
    links = ours.model.decide(pd.Series(TEXTS, INDEX), ours.names, top=3)
    frame = links.to_frame()
    assert frame.index.equals(INDEX)
    assert frame["concept_id"].isna().tolist() == [False, True, False, False]
    assert frame["decision"].tolist() == [link.decision for link in links]
    assert frame.iloc[3][["concept_id", "label"]].tolist() == ["XP:004004", "Curved nasal"]
    assert links[2:].to_frame().equals(frame[2:])
    every = links.to_frame(all_candidates=True)
    assert every.loc[20, "name"].tolist() == [found.name for found in links[3].candidates]
    assert every.loc[20, "rank"].tolist() == [1, 2, 3]


def test_pairs_may_be_the_rows_of_a_table(ours):
    pairs = [("the eye", "is big"), (None, None), ("the nose", None)]
    expected = ours.pairs.predict([("the eye", "is big"), ("", ""), ("the nose", "")])
    table = pd.DataFrame(pairs, list("abc"), ["premise", "hypothesis"])
    forms = [table, table.assign(x=1).iloc[:, ::-1], table.to_numpy(), [pairs[0], None, pairs[2]]]
    forms.append(pa.table(table.reset_index(drop=True)).rename_columns(["a", "b"]))
    assert [ours.pairs.predict(form) for form in forms] == [expected] * len(forms)
    frame = ours.pairs.predict(table).to_frame()
    assert frame.loc["a", "probability_yes"] == expected[0].probabilities["yes"]
    assert frame.loc["b"].isna().all()


@pytest.mark.parametrize("with_text", [False, True])
def test_spans_are_the_rows_of_the_commands_sheet(ours, keblm, with_text):
    notes = pd.Series(TEXTS, pd.Index(list("abcd"), name="id"), name="text")
    notes.to_csv("notes.csv")
    options = ["--dictionary", "terms.obo", "--out", "sheet.csv", *["--with-text"] * with_text]
    keblm("annotate", "backbone", "notes.csv", *options)
    sheet = pd.read_csv("sheet.csv", encoding="utf-8-sig", quoting=csv.QUOTE_MINIMAL)
    frame = ours.model.annotate(notes, dictionary=ours.names).to_frame(with_text)
    assert frame.loc[["b"]].isna().all(axis=None)
    frame = frame.dropna(subset="sentence").reset_index()
    expected = sheet[frame.columns].astype(frame.dtypes)
    pd.testing.assert_frame_equal(frame, expected, atol=1e-3)


def test_results_are_still_lists(ours):
    links, spans = ours.model.link(FILLED, ours.names), ours.tagging.predict(FILLED)
    for results in (links, spans):
        plain = [list(row) for row in results]
        assert (results, repr(results), copy.deepcopy(results)) == (plain, repr(plain), plain)
        assert json.dumps(results, default=asdict) == json.dumps(plain, default=asdict)
        assert pd.DataFrame(results[:1]).equals(pd.DataFrame(plain[:1]))
        assert (
            pd.DataFrame({"x": results})
            .explode("x")
            .equals(pd.Series(plain).explode().to_frame("x"))
        )
    spans += spans
    assert spans._repr_html_() is None
    with pytest.raises(ValueError, match="no longer matches"):
        spans.to_frame()


def test_drawn_text_stays_text_and_styles_stay_within_the_output(ours):
    hostile = "</div><img src=x onerror=alert(1)><script>alert(2)</script>{{ 7*7 }} $1 &amp; $2"
    names = pd.DataFrame({"concept_id": [hostile] * 2, "name": [hostile, "big kidney"]})
    notes = pd.Series([f"{hostile}. No big kidney.\n  {hostile}"], [hostile])
    found = ours.model.annotate(notes, dictionary=names)
    for drawing in (found, found[0], ours.tagging.predict(notes)):
        page = lxml.html.fragment_fromstring(drawing._repr_html_().strip())
        assert not page.xpath("//script | //img")
        assert "tex2jax_ignore" in page.classes
        rules = page.findtext("style").strip().splitlines()
        assert all(rule.strip().startswith(".keblm ") for rule in rules if rule)
        for tag in page.find_class("tag"):
            tag.drop_tree()
        assert page.find_class("text")[0].text_content() == notes.iloc[0]
    [negated] = lxml.html.fromstring(found._repr_html_()).find_class("negated")
    assert negated.text == "big kidney"


def test_only_the_start_of_many_texts_is_drawn(ours, monkeypatch):
    found = ours.model.annotate([f"{n} has a big kidney" for n in range(50)], dictionary=ours.names)
    assert "20 of 50 texts" in found._repr_html_()
    assert "49 has a " in found[45:]._repr_html_()
    monkeypatch.setattr(documents, "CHARACTERS_IN_A_CELL", 30)
    page = lxml.html.fromstring(found._repr_html_())
    assert [len(text.findall("mark")) for text in page.find_class("text")] == [1, 0]


def test_a_notebook_sees_progress_that_goes_and_warnings_that_stay(ours, monkeypatch, capsys):
    shown = []
    monkeypatch.setattr(notebook, "in_notebook", lambda: True)
    monkeypatch.setattr(notebook.CellOutput, "show", lambda _, output: shown.append(output))
    monkeypatch.setattr(logging.root, "handlers", [])
    ours.model.embed(["liver " * 999] + ["a"] * 8192)
    lines = [{"text/plain": f"{done} of 8,193 texts are done."} for done in ("0", "8,192")]
    assert shown == [*lines, {}]
    assert "1 of the inputs had over" in capsys.readouterr().err
    assert not logging.getLogger("keblm_ray").isEnabledFor(logging.INFO)


def test_a_reordered_list_gives_no_frame_and_a_corrected_one_does(ours):
    found = ours.model.annotate(pd.Series(TEXTS, INDEX), dictionary=ours.names)
    found[0] = found[0][:1]
    assert found.to_frame().index.tolist()[:2] == [40, 10]
    found.reverse()
    with pytest.raises(ValueError, match="no longer matches"):
        found.to_frame()
