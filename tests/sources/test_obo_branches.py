"""The key `under` of an ontology."""

import pytest

from keblm_ray.errors import InputError
from keblm_ray.sources.obo import Obo

PARENTS = {0: [], 1: [0], 2: [0], 3: [1, 2], 4: [3, 5], 5: [4], 6: [2]}
"""Term 3 is in two branches, and 4 and 5 make a cycle."""


@pytest.fixture
def path(tmp_path):
    stanzas = [
        f"[Term]\nid: X:{id}\nname: term {id}\n" + "".join(f"is_a: X:{p}\n" for p in parents)
        for id, parents in reversed(PARENTS.items())
    ]
    (tmp_path / "a.obo").write_text("\n".join(stanzas))
    return str(tmp_path / "a.obo")


@pytest.mark.parametrize(
    ("under", "kept"), [("X:1", "1345"), (["X:6", "X:5"], "456"), (None, "0123456")]
)
def test_only_the_branches_and_the_links_within_them_are_kept(path, under, kept):
    tables = Obo(path=path, under=under).read().tables
    assert set(tables["names"]["concept_id"].to_pylist()) == {f"X:{id}" for id in kept}
    links = sum(str(parent) in kept for id in kept for parent in PARENTS[int(id)])
    assert len(tables["triples"]) == links


def test_an_unknown_term_is_refused(path):
    with pytest.raises(InputError, match="has no term X:9, which the key under names"):
        Obo(path=path, under="X:9").read()
