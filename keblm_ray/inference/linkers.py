"""Opens a model's linkers, and keeps each open while its dictionary's files stay the same."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import compress

from keblm_ray.inference.dictionaries import Dictionaries, ModelDictionaries, kept_open, sources_of
from keblm_ray.linking.calibration import Calibration
from keblm_ray.linking.candidate import Candidate, Link
from keblm_ray.linking.linker import Linker, MentionPart, candidates_of, split_mentions
from keblm_ray.linking.settings import NGRAM_WEIGHT, VERSION, LinkerSettings, Splitting
from keblm_ray.linking.storage import cached_calibration, cached_linker
from keblm_ray.model.backbone import Pooling
from keblm_ray.model.encoder import Encoder
from keblm_ray.model.loader import SavedModel
from keblm_ray.sources.base import Source

log = logging.getLogger(__name__)


@dataclass
class OpenLinker:
    """Links with one model and one dictionary, and decides by their calibration."""

    linker: Linker
    weights: str
    """Identifies the model's weights."""
    splitting: Splitting
    """With the task's dictionary, this is the task's. Otherwise each candidate is one concept."""
    splitting_in_documents: Splitting
    dev_calibration: Calibration | None
    checked_precisions: set[float] = field(default_factory=set)

    @cached_property
    def calibration(self) -> Calibration:
        calibration = self.dev_calibration
        if calibration and calibration.version != VERSION:
            log.warning(
                "This model's calibration is from an earlier keblm-ray, so the dictionary's names "
                "stand in for it. To accept more, run its finetune again, which trains nothing."
            )
            calibration = None
        calibration = calibration or cached_calibration(self.linker, self.weights)
        log.info(calibration.describe())
        return calibration

    def warn_if_unreachable(self, accept_at: float) -> None:
        if accept_at not in self.checked_precisions and not self.calibration.can_accept(accept_at):
            log.warning(
                f"The calibration cannot show a precision of {accept_at:.1%}, so nothing is "
                "accepted. Ask for less, or fine-tune with more dev mentions."
            )
        self.checked_precisions.add(accept_at)

    def is_cut(self, mentions: Sequence[str]) -> list[bool]:
        """Says of each mention whether the encoder gets only the start of one of its parts."""
        linker = self.linker
        encoder, settings = linker.encoder, linker.settings
        assert encoder is not None
        # A token has at least a byte, so most mentions need no tokenizing. Half is a wide margin.
        long = [text for text in set(mentions) if 2 * len(text.encode()) > settings.max_length]
        parts = split_mentions(long, linker.dictionary, self.splitting)
        texts = [linker.dictionary.normalize(part) for mention in parts for part in mention]
        is_cut = encoder.is_cut(texts, settings.pooling, settings.max_length) if texts else []
        owners = (mention for mention, split in zip(long, parts, strict=True) for _ in split)
        cut = set(compress(owners, is_cut))
        return [mention in cut for mention in mentions]

    def link(self, mentions: list[str], top: int) -> list[list[Candidate]]:
        found = self.linker.link(mentions, top, self.splitting)
        return [candidates_of(parts, top) for parts in found]

    def decide(
        self, mentions: list[str], top: int, accept_at: float, in_documents: bool = False
    ) -> list[Link]:
        splitting = self.splitting_in_documents if in_documents else self.splitting
        return self.judge(self.linker.link(mentions, top, splitting), top, accept_at)

    def judge(self, found: Iterable[list[MentionPart]], top: int, accept_at: float) -> list[Link]:
        threshold = self.calibration.threshold(accept_at)
        return [
            Link(
                candidates=candidates_of(parts, top),
                confidence=self.calibration.confidence(parts),
                decision=self.calibration.decide(parts, threshold),
            )
            for parts in found
        ]


class Linkers:
    """Holds the linkers that a model used last. `tuned` has its settings if it learnt to link."""

    def __init__(
        self,
        saved: SavedModel,
        dictionaries: ModelDictionaries,
        encoder: Encoder,
        tuned: LinkerSettings | None,
        weights: str,
    ) -> None:
        self.saved, self.encoder, self.is_tuned = saved, encoder, tuned is not None
        self.dictionaries, self.weights = dictionaries, weights
        # The links of stored models depend on these defaults.
        self.settings = tuned or LinkerSettings(True, 25, saved.pooling, NGRAM_WEIGHT)
        self._open: dict[object, OpenLinker] = {}

    def get(self, dictionaries: Dictionaries, pooling: Pooling | None) -> OpenLinker:
        sources = sources_of(dictionaries)
        settings = self.settings._replace(pooling=pooling or self.settings.pooling)
        return kept_open(self._open, sources, settings, partial(self._load, sources, settings))

    def _load(self, sources: list[Source], settings: LinkerSettings) -> OpenLinker:
        record = self.dictionaries.saved_linker
        dictionary = self.dictionaries.names(sources, settings.strip_punctuation)
        is_scored = not sources or self.dictionaries.was_scored_with(dictionary)
        scored = record if is_scored else None
        for note in self._caveats(scored is not None, settings):
            log.warning(note)
        return OpenLinker(
            linker=cached_linker(dictionary, self.encoder, settings, self.weights),
            weights=self.weights,
            splitting=scored.splitting if scored else "none",
            splitting_in_documents=record.splitting if record else "lists",
            dev_calibration=scored.calibration if scored and settings == self.settings else None,
        )

    def _caveats(self, is_scored_dictionary: bool, settings: LinkerSettings) -> Iterable[str]:
        """Yields what a user who has seen the fine-tuning's score should know."""
        name, record = self.saved.name, self.dictionaries.saved_linker
        if not record:
            if self.is_tuned:
                yield (
                    f"The scores of {name} assumed its task's dictionary, perhaps with labelled "
                    "mentions added. That is not beside it, so it may do worse here."
                )
            return
        if not is_scored_dictionary:
            yield (
                f"This is not the dictionary that {name} was scored with: its {record.split} top1 "
                f"of {record.top1:.1%} assumed {record.described}. Without a dictionary, link uses "
                "that."
            )
        if settings.pooling != self.settings.pooling:
            yield f"{name} was trained and scored with {self.settings.pooling} pooling."
        if record.used_documents:
            yield (
                f"The scores of {name} also used each mention's abstract, for its abbreviations, "
                "and the gold parts of composites. Only annotate expands abbreviations, and you "
                "may give parts with bars between them."
            )
