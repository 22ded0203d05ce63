"""Joins a dictionary's matches with the spans of a model that has learnt to find mentions.

The tagger alone is no better than the matcher that taught it, so it only proposes changes: to add a
span, to lengthen a match, or to drop an acronym. A change is made if span and concept are
likely enough to be both right, which the linker's confidence helps to say.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from statistics import fmean
from typing import Literal, NamedTuple

from keblm_ray.inference.linkers import OpenLinker
from keblm_ray.inference.mention_tags import TaggedText, tag_texts
from keblm_ray.inference.spans import link_places
from keblm_ray.linking.candidate import ACCEPT_AT, Link
from keblm_ray.linking.definitions import find_definitions, singular
from keblm_ray.linking.dictionary import Concept
from keblm_ray.linking.long_forms import FUNCTION_WORDS
from keblm_ray.linking.matcher import Found, Matcher, longest_first
from keblm_ray.linking.meanings import Meaning
from keblm_ray.linking.negation import negated
from keblm_ray.linking.normalization import is_acronym
from keblm_ray.linking.patterns import is_no_finding
from keblm_ray.linking.segmentation import WORD, Offsets
from keblm_ray.linking.stems import bases_in, stem_of
from keblm_ray.linking.surroundings import add_short_forms, is_changed_by_neighbours
from keblm_ray.model.encoder import Encoder

VERSION = 1
"""Raise it with any change to which spans are chosen."""
LEAST_PROPOSED = 0.04
"""A span to which the tagger gives less is not linked, which saves most of the time."""

Kind = Literal["acronym", "new", "longer"]
"""An `acronym` is a match that its text does not define. A `longer` span has a match in it."""
LEAST_TAKEN = 0.35
"""A span raises F1 if it is right more often than half the F1, which is about 0.7."""
LEAST_KEPT = 0.15
"""An acronym needs less to stay than abstracts suggest, since clinicians seldom define theirs."""
WEIGHTS: dict[Kind, dict[str, float]] = {
    "acronym": {"constant": -0.23, "tagger": 0.77},
    "new": {
        "constant": -4.8,
        "tagger": 0.54,
        "linker": 0.71,
        "cosine": 0.52,
        "unsaid_words": -0.49,
        "says_more": 0.62,
        "has_digit": -1.43,
        "is_named": 1.0,
    },
    "longer": {
        "constant": -6.43,
        "tagger": 0.46,
        "cosine": 0.6,
        "goes_on": -1.17,
        "is_long_form": 1.16,
    },
}
"""Each kind has a logistic regression for whether span and concept are both right. They were fitted
on the suite's dev splits and NCBI-disease's train, by `python -m benchmarks.annotators.weights`."""
_GENERAL = set(
    map(stem_of, bases_in("abnormal anomaly defect disease disorder morphology syndrome"))
)


class Proposal(NamedTuple):
    found: Found
    kind: Kind
    features: dict[str, float]

    @property
    def probability(self) -> float:
        logit = sum(weight * self.features[name] for name, weight in WEIGHTS[self.kind].items())
        return (1 + math.tanh(logit / 2)) / 2


class MatchedText:
    """Holds what the matcher and the tagger say of one text."""

    def __init__(self, text: str, meanings: dict[Offsets, Meaning], tagged: TaggedText) -> None:
        self.text, self.meanings, self.tagged = text, meanings, tagged
        self.matches = longest_first(text, meanings, nested=False)
        self._match_at: list[Found | None] = [None] * len(text)
        for match in self.matches:
            self._match_at[match.start : match.end] = [match] * (match.end - match.start)
        definitions = find_definitions(text)
        self._long_forms = {definition.long_at for definition in definitions}
        self._short_forms = {singular(definition.short) for definition in definitions}
        self._concepts = Counter(match.meaning.concept_id for match in self.matches)
        spans = tagged.spans(LEAST_PROPOSED)
        self.spans = self._averaged({at: p for at, p in spans if self._may_be_proposed(*at)})
        """Holds the probability of each of the tagger's spans that is no match."""

    def proposal(self, place: Offsets, link: Link) -> Proposal:
        """Proposes one of `spans`, with its link."""
        best, inner = link.candidates[0], self._matches_at(*place)
        meaning = Meaning((Concept(best.concept_id, best.label, []),), round(link.confidence, 4))
        inner_uses = sum(match.meaning.concept_id == best.concept_id for match in inner)
        phrase = self.text[slice(*place)]
        topics = _topics(phrase)
        features = {
            "constant": 1,
            "tagger": _logit(self.spans[place]),
            "linker": _logit(link.confidence),
            "cosine": 10 * best.score,
            "unsaid_words": min(3, len(_topics(best.label) - topics)),
            "says_more": bool(topics - _topics(best.name)),
            "has_digit": any(map(str.isdigit, phrase)),
            "is_named": self._concepts[best.concept_id] > inner_uses,
            "goes_on": bool(inner) and inner[-1].end < place[1],
            "is_long_form": place in self._long_forms,
        }
        return Proposal(Found(*place, meaning), "longer" if inner else "new", features)

    def acronyms(self) -> Iterator[Proposal]:
        """Yields the acronyms that the text does not define. Many are a gene's, as RB1 is."""
        open_acronyms = {
            (start, end): self.tagged.within_mention((start, end))
            for start, end, _ in self.matches
            if is_acronym(self.text[start:end])
            if singular(self.text[start:end]) not in self._short_forms
        }
        for place, probability in self._averaged(open_acronyms).items():
            features = {"constant": 1, "tagger": _logit(probability)}
            yield Proposal(Found(*place, self.meanings[place]), "acronym", features)

    def changed(self, proposals: Iterable[Proposal], nested: bool) -> list[Found]:
        """Returns the mentions once the proposals are decided, with the short forms of new ones."""
        meanings, is_used, added = dict(self.meanings), bytearray(len(self.text)), list[Found]()
        for proposal in sorted(proposals, key=lambda proposal: -proposal.probability):
            start, end, _ = proposal.found
            if proposal.kind == "acronym":
                if proposal.probability < LEAST_KEPT:
                    del meanings[start, end]
            elif proposal.probability >= LEAST_TAKEN and not any(is_used[start:end]):
                is_used[start:end] = b"\1" * (end - start)
                added.append(proposal.found)
        meanings |= {(start, end): meaning for start, end, meaning in self._without_denials(added)}
        add_short_forms(self.text, meanings)
        return longest_first(self.text, meanings, nested)

    def _without_denials(self, added: list[Found]) -> Iterator[Found]:
        """Drops a span that has swallowed what denies it, as "negative tinnitus" has."""
        places, cores = [found[:2] for found in added], []
        for start, end in places:
            *_, last_word = WORD.finditer(self.text, start, end)
            cores.append(
                inner[0][:2] if (inner := self._matches_at(start, end)) else last_word.span()
            )
        denials = zip(added, negated(self.text, places), negated(self.text, cores), strict=True)
        return (
            found for found, is_denied, is_core_denied in denials if is_denied >= is_core_denied
        )

    def _matches_at(self, start: int, end: int) -> list[Found]:
        return list({match.start: match for match in self._match_at[start:end] if match}.values())

    def _may_be_proposed(self, start: int, end: int) -> bool:
        """Says whether a span is a whole phrase that cuts no match. Acronyms are the matcher's."""
        phrase, inner = self.text[start:end], self._matches_at(start, end)
        if any(m.start < start or end < m.end or (start, end) == m[:2] for m in inner):
            return False
        words = WORD.findall(phrase)
        has_edges = all(
            w[0].isalnum() and w not in FUNCTION_WORDS for w in (words[0].lower(), words[-1])
        )
        is_whole = has_edges and phrase.count("(") == phrase.count(")")
        is_symbol = is_acronym(phrase) or singular(phrase) in self._short_forms
        return is_whole and not (
            is_symbol or is_no_finding(phrase) or is_changed_by_neighbours(self.text, start, end)
        )

    def _averaged(self, probabilities: dict[Offsets, float]) -> dict[Offsets, float]:
        """Gives equal phrases their mean, since a phrase has one sense within a document."""
        phrases = {(start, end): self.text[start:end].lower() for start, end in probabilities}
        groups = defaultdict(list)
        for place, probability in probabilities.items():
            groups[phrases[place]].append(probability)
        means = {phrase: fmean(group) for phrase, group in groups.items()}
        return {place: means[phrase] for place, phrase in phrases.items()}


@dataclass(frozen=True)
class MentionFinder:
    """Finds one dictionary's mentions. `encoder` has the mentions adapter and its head."""

    encoder: Encoder
    matcher: Matcher
    linker: OpenLinker

    def find(self, texts: list[str], nested: bool) -> list[list[Found]]:
        return [document.changed(proposals, nested) for document, proposals in self.propose(texts)]

    def propose(self, texts: list[str]) -> list[tuple[MatchedText, list[Proposal]]]:
        meanings, tagged = map(self.matcher.meanings, texts), tag_texts(texts, self.encoder)
        documents = list(map(MatchedText, texts, meanings, tagged))
        places = [list(document.spans) for document in documents]
        links = link_places(texts, places, self.encoder.tokenizer.pieces, self.linker, ACCEPT_AT)
        acronyms = [list(document.acronyms()) for document in documents]
        known = self._known_labels(proposal.found.meaning.label for proposal in chain(*acronyms))
        proposed = []
        for document, its_links, its_acronyms in zip(documents, links, acronyms, strict=True):
            linked = zip(document.spans, its_links, strict=True)
            spans = [document.proposal(place, link) for place, link in linked if _is_new(link)]
            doubted = [one for one in its_acronyms if one.found.meaning.label in known]
            proposed.append((document, spans + doubted))
        return proposed

    def _known_labels(self, labels: Iterable[str]) -> set[str]:
        """Returns the labels that the tagger takes for mentions, and so may overrule a match of.

        A model that has learnt diseases knows nothing of the drugs that a dictionary may also have.
        """
        distinct = sorted(set(labels))
        tagged = zip(distinct, tag_texts(distinct, self.encoder), strict=True)
        return {label for label, tags in tagged if tags.within_mention((0, len(label))) > 0.5}


def _is_new(link: Link) -> bool:
    """An equal name that is no match was refused for a reason, as the title "Ms" is."""
    return bool(link.candidates) and link.candidates[0].score < 1


def _logit(probability: float) -> float:
    bounded = min(max(probability, 1e-3), 1 - 1e-3)
    return math.log(bounded / (1 - bounded))


def _topics(phrase: str) -> set[str]:
    """Returns the stems of a phrase's words, but for those that any name may have or lack."""
    words = (base for base in bases_in(phrase) if base[0].isalnum() and base not in FUNCTION_WORDS)
    return set(map(stem_of, words)) - _GENERAL
