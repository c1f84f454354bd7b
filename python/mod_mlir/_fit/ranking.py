"""A reranker's pairs, by query."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from .._description import Roles
from .data import Batch, Data, Source
from .objective import Logits, count_equal
from .share import Share

# Scores span about ten, and the few best passages are what counts.
_TEMPERATURE = 2
# The weight of the scores themselves, which users cut at a threshold.
_CALIBRATION = 0.02


class Ranking(Logits):
    """A row is a pair's logit, a zero, and the number of its query."""

    answer, answerers, safe_quality = "best passage", "queries", 0.97
    has_entropy = False

    def __init__(self, outputs: list[str], roles: Roles) -> None:
        super().__init__(outputs, roles, 1, picks_token=False)
        self._tokens = next(name for name, role in roles.items() if role == "tokens")
        self._numbers: dict[tuple[int, ...], int] = {}

    def number_queries(self, batch: Batch) -> Iterator[int]:
        """A pair ends with the separator that also ends its query."""
        tokens = batch[self._tokens]
        for row, real in zip(tokens, self.find_real_tokens(batch, tokens.shape), strict=True):
            ids = row[real].tolist()
            yield self._numbers.setdefault(tuple(ids[: ids.index(ids[-1]) + 1] if ids else ()), len(self._numbers))

    def _get_rows(self, output: Tensor, batch: Batch) -> Tensor:
        return torch.cat([super()._get_rows(output, batch), torch.tensor([[*self.number_queries(batch)]]).T], 1)

    def _measure(self, rows: Tensor, dense: Tensor) -> Tensor:
        return super()._measure(rows[:, :2], dense[:, :2])

    @staticmethod
    def _get_log_shares(rows: Tensor) -> Tensor:
        """Of each passage, in a softmax over its query's."""
        scores, are_rivals = rows[:, 0] / _TEMPERATURE, rows[:, 2:] == rows[:, 2]
        return scores - torch.where(are_rivals, scores, -torch.inf).logsumexp(1)

    def measure_softly(self, rows: Tensor, dense: Tensor) -> Tensor:
        expected = self._get_log_shares(dense)
        margins = _TEMPERATURE**2 * expected.exp() * (expected - self._get_log_shares(rows))
        return margins + _CALIBRATION * (rows[:, 0] - dense[:, 0]).square() / 2

    def _shape_noise(self, dense: Tensor, noise: Tensor) -> Tensor:
        shares, are_rivals = self._get_log_shares(dense).exp(), (dense[:, 2:] == dense[:, 2]).float()
        margins = noise[:, 0] * shares.sqrt()
        drawn = margins - shares * (are_rivals @ margins) + _CALIBRATION**0.5 * noise[:, 1]
        return torch.nn.functional.pad(drawn[:, None], (0, 2))

    def get_answers(self, rows: Tensor) -> Tensor:
        queries = (rows[rows[:, 2] == number, 0] for number in rows[:, 2].unique())
        return torch.tensor([int(scores.argmax()) for scores in queries if len(scores) > 1], dtype=torch.int64)

    def compare(self, answers: Tensor, dense: Tensor) -> Share:
        return count_equal(answers, dense)


class Queries(Source):
    """A sample is all of a query's pairs."""

    can_pad = True

    def __init__(self, pairs: Source, ranking: Ranking) -> None:
        groups: dict[int, list[int]] = defaultdict(list)
        for sample in range(len(pairs.lengths)):
            groups[next(ranking.number_queries(pairs.collate([sample])))].append(sample)
        self._pairs, self._groups = pairs, [group for group in groups.values() if len(group) > 1]
        self.name, self.summary = pairs.name, pairs.summary
        self.lengths = [len(group) * max(pairs.lengths[i] for i in group) for group in self._groups]
        self.covers_most = 2 * sum(map(len, self._groups)) > len(pairs.lengths)

    def _list_pairs(self, samples: Sequence[int]) -> list[int]:
        return [pair for sample in samples for pair in self._groups[sample]]

    def collate(self, samples: Sequence[int]) -> Batch:
        return self._pairs.collate(self._list_pairs(samples))

    def count_tokens(self, batch: Batch) -> int:
        return self._pairs.count_tokens(batch)

    def flatten(self, samples: Sequence[int]) -> Data:
        return Data(self._pairs, self._list_pairs(samples))


def flatten(data: Data) -> Data:
    """With a sample for each sequence, as users batch them."""
    return data.source.flatten(data.samples) if isinstance(data.source, Queries) else data
