"""What a fit came to, in words."""

from collections.abc import Iterator

from .budget import MOST_LOST_COPIES
from .objective import Objective
from .review import Build, Review

# Below this gain, a user is better off with the dense model.
_LEAST_GAIN = 1.1


def state_verdict(review: Review, objective: Objective, precision: str | None) -> str:
    gain, quality = review.speed_ups[1], review.marks.score.quality
    dense = f"the dense model{f' in {precision}' if precision else ''}"
    kept = f"keeps the same {objective.answer} for {quality} of {quality.size:,} held-back {objective.answerers}"
    if objective.answerers == "embeddings":
        kept = f"keeps {quality} of the {objective.answer} of {quality.size:,} held-back embeddings"
    if not review.plan.capacities and not review.plan.widths:
        verdict = "Not worth it: nothing could be saved within the budget, so the model is unchanged."
    elif gain < _LEAST_GAIN:
        verdict = f"Not worth it: the fitted model is only {gain:.2f}x as fast as {dense}, and {kept}."
    else:
        verdict = f"The fitted model is {gain:.2f}x as fast as {dense}, and {kept}."
    if not precision and (low := review.figures.get(Build(False, "int8"))) and low.speed_ups[1] > gain:
        verdict += f" Plain int8 gains more, {low.speed_ups[1]:.2f}x, and keeps {low.quality.mean:.1%}."
    return verdict


def list_doubts(review: Review, objective: Objective, budget: float | None) -> Iterator[str]:
    marks, quality = review.marks, review.marks.score.quality
    if budget and quality.mean < budget:
        yield f"even the dense model keeps only {quality.mean:.1%} at this precision, which is under the budget"
    for length, score in marks.lengths.items():
        if score.quality.interval[1] < min(quality.interval[0], budget or 1):
            yield f"on samples of {length} tokens, only {score.quality} keep the same {objective.answer}"
    if marks.copying is not None and (dense := review.dense.copying or 0) - marks.copying > MOST_LOST_COPIES:
        yield f"the model copies {marks.copying:.0%} of a string from its prompt, and the dense one {dense:.0%}"
