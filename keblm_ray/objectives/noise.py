"""Rewrites one text of a pair as another vocabulary might, without changing its concept.

An ontology's names are tidy, and every word of them counts. A model that sees nothing else takes
any word for the meaning, and links "diverticulitis (disorder)" to a tic disorder. So some texts
gain a word or two at either end, and some have their words in another order, as in "cyst, renal".

No tag is listed. Half of the added words are drawn from the batch, so the commoner a word is in the
sources, the less it comes to count. The others are the backbone's common words, which the sources
may lack. A qualifier still counts wherever it is all that tells two concepts in a batch apart.
"""

from functools import lru_cache
from itertools import islice

import numpy as np
import tokenizers

from keblm_ray.model.tokenizer import Tokenizer

COMMON_WORDS = 4000
MOST_ADDED_WORDS = 2
SHARE_AT_THE_END = 0.75
REORDERED_PER_PADDED = 0.4
NEGATIONS = frozenset({"no", "non", "not", "without"})


def with_noise(
    texts: list[str], share: float, tokenizer: Tokenizer, rng: np.random.Generator
) -> list[str]:
    """Adds words to one text in that `share` of the pairs, whose texts are given in turn."""
    own = [word for text in texts for word in text.split() if _may_be_filler(word)]
    pools = [pool for pool in (own, _common_words(tokenizer.definition)) if pool]
    noisy, pairs = list(texts), len(texts) // 2
    places = 2 * np.arange(pairs) + rng.integers(2, size=pairs)
    is_reordered = rng.random(pairs) < REORDERED_PER_PADDED * share
    is_padded = rng.random(pairs) < share
    for place in places[is_reordered]:
        words = noisy[place].split()
        cut = rng.integers(len(words) or 1)
        noisy[place] = " ".join(words[cut:] + words[:cut])
    for place in places[is_padded] if pools else ():
        pool, count = pools[rng.integers(len(pools))], 1 + rng.integers(MOST_ADDED_WORDS)
        added = " ".join(pool[index] for index in rng.integers(len(pool), size=count))
        is_last = rng.random() < SHARE_AT_THE_END
        noisy[place] = f"{noisy[place]} {added}" if is_last else f"{added} {noisy[place]}"
    return noisy


def _may_be_filler(word: str) -> bool:
    """A number, a sign, a letter as in "hepatitis b" and a negation always change the meaning."""
    return word.isalpha() and len(word) > 1 and word not in NEGATIONS


@lru_cache(maxsize=4)
def _common_words(definition: str) -> list[str]:
    """Returns the first words of a tokenizer's vocabulary, which lists frequent ones first."""
    backend = tokenizers.Tokenizer.from_str(definition)
    tokens = (backend.decode([id]).strip().lower() for id in range(backend.get_vocab_size()))
    return list(islice(filter(_may_be_filler, tokens), COMMON_WORDS))
