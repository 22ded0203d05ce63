"""Consolidates the adapters: their fusion learns from masked documents, and by replaying them.

Masked LM alone, which is the KEBLM paper's method and our `replay: 0`, gives the fusion no reason
to use the synonym adapter, whose gain is then mostly lost. So some steps replay one adapter's
examples, in either of two ways:

- By distillation, the fused model learns to give the hidden states that the adapter gives alone.
  That needs no head or negatives, so it serves any objective.
- By the adapter's own loss. The contrastive method does this for adapters that have InfoNCE.
"""

import math
import textwrap
from collections.abc import Sequence
from fractions import Fraction
from functools import partial
from typing import ClassVar, Literal, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import NonNegativeFloat, PositiveFloat, model_validator

from keblm_ray.config.training import Count, Length, Share
from keblm_ray.model.backbone import Backbone
from keblm_ray.model.batch import Batch
from keblm_ray.model.tokenizer import Tokenizer
from keblm_ray.objectives.base import FEWEST_TEXTS, Draw, Examples, Objective, Partition, Replay
from keblm_ray.objectives.joint import CHARACTERS_PER_TOKEN, split_passages
from keblm_ray.objectives.losses import InfoNCELoss, Loss, MaskedLMLoss, distillation_loss
from keblm_ray.objectives.texts import MaskedTextObjective
from keblm_ray.sources.tables import Tables

# These are the contrastive method's defaults, on which stored runs depend.
SHARE_OF_STEPS, FEWEST_STEPS, MOST_STEPS = 0.15, 30, 2000
PAIRS_IN_A_STEP = 128

TEXT_COLUMNS = {"documents": "text", "descriptions": "text", "concepts": "name"}
PASSAGE_CHARACTERS = 512 * CHARACTERS_PER_TOKEN
"""A longer document is split, since a step reads at most 512 tokens of each example."""


class Consolidation(MaskedTextObjective):
    """Trains the fusion by masked LM, and by distilling every adapter."""

    table = "documents"
    stand_ins = ("descriptions", "concepts")
    metric = "document_loss"
    tiny_lr = 1e-3

    batch_size: Count = 32
    max_length: Length = 512
    clip: NonNegativeFloat = 0
    """Clipping is off, because it shrinks the gradient of the adapter that the fusion is farthest
    from, and the fusion would then lose that adapter's gain."""
    replay: Share = 0.5
    """The share of steps that replay an adapter. 0 is the KEBLM paper's method. `epochs` counts
    only the other steps."""
    replay_batch_size: Count | None = None
    """The number of texts in a replay step, which has as many micro-batches as any other. The
    default is `batch_size`, which is also the least allowed."""
    replay_examples: Count = 100_000
    """The number of each adapter's examples that replay draws on."""
    replay_weight: PositiveFloat = 10
    """The factor on the mean squared error with which replay distils an adapter."""

    @model_validator(mode="after")
    def _every_worker_gets_replay_texts(self) -> Self:
        if self.replay_batch_size and self.replay_batch_size < self.batch_size:
            raise ValueError(f"replay_batch_size must be at least batch_size, {self.batch_size}")
        return self

    @classmethod
    def example_keys(cls) -> set[str]:
        return {"held_out"}

    @property
    def loss(self) -> Loss:
        return MaskedLMLoss(self.mask_share, trains_head=True, compile=bool(self.compile))

    @property
    def learns_fusion(self) -> bool:
        return True

    def examples(self, partition: Partition) -> Examples:
        tables = [name for name in TEXT_COLUMNS if name in partition.tables]
        columns = (partition.tables[name][TEXT_COLUMNS[name]] for name in tables)
        rows = pa.concat_tables(pa.table({"text": column}) for column in columns)
        among = sum(partition.sizes[name] for name in tables)
        if among < FEWEST_TEXTS:  # There may be no whole document to spare.
            rows = _in_passages(rows)
            among = len(rows)
        # The text decides, and not the id, because one text often stands under several ids.
        held = self.held_out.choose(rows["text"], among, at_least_one=partition.is_whole)
        return Examples(_in_passages(rows.filter(~held)), _in_passages(rows.filter(held), most=1))

    def total_steps(self, examples: int, adapters: Sequence[int] = ()) -> int:
        return self.steps or math.ceil(super().total_steps(examples) / (1 - self._exact_replay))

    def draw_at(self, step: int, adapters: int) -> Draw:
        """Spreads the replay steps evenly, and gives them to the adapters in turn."""
        replays = math.floor(step * self._exact_replay)
        is_replay = math.floor((step + 1) * self._exact_replay) > replays
        return Draw(step - replays, teacher=replays % adapters if is_replay else None)

    def replay_of(self, adapter: Objective) -> Replay:
        loss = partial(distillation_loss, weight=self.replay_weight)
        return Replay(self.replay_examples, self.replay_batch_size or self.batch_size, loss)

    @property
    def _exact_replay(self) -> Fraction:
        return Fraction(str(self.replay if self.learns_fusion else 0))


class ContrastiveConsolidation(Consolidation):
    """Takes the adapters' mean, or trains a fusion mostly on the adapters' own losses.

    The mean is already a good model, so the stage is short however large the corpus is.
    """

    tiny_lr = 2.5e-3
    fingerprint_extra: ClassVar = {"_method": "contrastive"}
    uses_stated_pooling = True

    fusion: Literal["learned", "mean"] | None = None
    """The fusion is `learned`, or is the plain `mean` of the adapters, with which only the
    masked-word head trains. The default is `mean` if the backbone states a pooling, as sentence
    encoders do, unless you set `steps`, `epochs`, `lr` or a key of replay."""
    epochs: PositiveFloat | None = None  # type: ignore[assignment]
    """The number of passes over the documents. By default a learned fusion makes 15% as many steps
    as all adapters together, from 30 to 2,000, and a mean makes 30."""
    max_length: Length = 128
    """The most tokens of a document in a step. Of a longer one, each step draws another part."""
    clip: NonNegativeFloat = 1
    """The largest norm of a step's gradient, or 0 for no clipping."""
    dropout: Share | None = 0
    replay: Share = 0.9
    """The share of steps that train on an adapter's pairs by its loss, or that distil an adapter
    which has no pairs. The others predict masked words in documents."""
    replay_batch_size: Count | None = None
    """The number of pairs in such a step, by default 128. It is rounded up to a multiple of
    `batch_size`."""

    @property
    def accumulates(self) -> bool:
        return False  # Its replay steps have in-batch negatives.

    @property
    def learns_fusion(self) -> bool:
        return self.fusion != "mean"

    def for_backbone(self, backbone: Backbone) -> Self:
        # The mean keeps a sentence encoder near its own vectors, and there beat a learned fusion.
        given = self.model_dump(exclude_unset=True, exclude_none=True)
        is_tuned = any(key in ("steps", "epochs", "lr") or "replay" in key for key in given)
        is_mean = backbone.stated_pooling and not is_tuned
        return self.model_copy(update={"fusion": self.fusion or ("mean" if is_mean else "learned")})

    def total_steps(self, examples: int, adapters: Sequence[int] = ()) -> int:
        if self.steps or self.epochs:
            return super().total_steps(examples)
        wanted = math.ceil(SHARE_OF_STEPS * sum(adapters)) if self.learns_fusion else 0
        return min(MOST_STEPS, max(FEWEST_STEPS, wanted))

    def encode(
        self, examples: pa.Table, lookup: Tables, tokenizer: Tokenizer, rng: np.random.Generator
    ) -> Batch:
        size = self.max_length * CHARACTERS_PER_TOKEN
        parts = [_any_part(text, size, rng) for text in self.texts(examples, lookup)]
        return super().encode(pa.table({"text": parts}), lookup, tokenizer, rng)

    def replay_of(self, adapter: Objective) -> Replay:
        if not isinstance(adapter.loss, InfoNCELoss):
            return super().replay_of(adapter)
        # Every worker needs equally many pairs.
        batches = math.ceil((self.replay_batch_size or PAIRS_IN_A_STEP) / self.batch_size)
        return Replay(self.replay_examples, batches * self.batch_size, distillation=None)


def _in_passages(rows: pa.Table, most: int | None = None) -> pa.Table:
    """Replaces each long text by its passages, or by the first `most` of them."""
    is_long = pc.greater(pc.utf8_length(rows["text"]), PASSAGE_CHARACTERS)
    texts = rows.filter(is_long)["text"].to_pylist()
    passages = [part for text in texts for part in split_passages(text, PASSAGE_CHARACTERS)[:most]]
    split = pa.table([passages], schema=rows.schema)
    return pa.concat_tables([rows.filter(pc.invert(is_long)), split])


def _any_part(text: str, size: int, rng: np.random.Generator) -> str:
    """Draws one of a text's runs of words, each of `size` characters at most."""
    parts = textwrap.wrap(text, size) if len(text) > size else []
    return parts[rng.integers(len(parts))] if parts else text
