"""Keyword queries with candidates to rerank, made from plain sentences."""

import math
import random
from collections import Counter, defaultdict
from collections.abc import Sequence

CANDIDATES = 8


def make_queries(sentences: Sequence[str], count: int) -> list[list[tuple[str, str]]]:
    """A query has three words of a sentence and two of the next, so no passage need hold them all.

    Its candidates are those that share the rarest words with it, as a first stage of retrieval would find them.
    """
    passages = [each for each in dict.fromkeys(sentences) if 10 <= len(each.split()) <= 40]
    words = [[word for word in dict.fromkeys(each.lower().split()) if word.isalpha()] for each in passages]
    places: dict[str, list[int]] = defaultdict(list)
    for number, own in enumerate(words):
        for word in own:
            places[word].append(number)
    telling = [[word for word in own if len(places[word]) < len(passages) / 50] for own in words]
    draw, queries = random.Random(0), []
    for number in draw.sample(range(len(passages) - 1), len(passages) - 1):
        if min(map(len, telling[number : number + 2])) < 3:
            continue
        query = draw.sample(telling[number], 3) + draw.sample(telling[number + 1], 2)
        overlaps: Counter[int] = Counter()
        for word in query:
            overlaps.update(dict.fromkeys(places[word], round(100 * math.log(len(passages) / len(places[word])))))
        if len(overlaps) >= CANDIDATES:
            queries.append([(" ".join(query), passages[i]) for i, _ in overlaps.most_common(CANDIDATES)])
        if len(queries) == count:
            break
    return queries
