"""A few of the random graphs of scripts/differ, and that it would notice a fault."""

import pytest

import differ
import themes
from differ import Recipe, find_fault, shrink

SEEDS = {"sizes": (0, 1, 2, 14, 40, 43, 155), "types": (7, 21, 28, 36, 41), "attention": range(4)}


@pytest.mark.parametrize(("theme", "seed"), [(theme, seed) for theme in SEEDS for seed in SEEDS[theme]])
def test_random_graph(theme, seed):
    recipe = Recipe.draw(theme, seed)
    assert recipe.grow().find_results()
    assert find_fault(recipe) is None


def test_a_fault_is_found_and_shrunk(monkeypatch):
    def add_one(library, feed):
        return {name: array + ("size_sign" in name) for name, array in library(**feed).items()}

    monkeypatch.setattr(differ, "run_library", add_one)
    needed = (themes.tensor, 1), (themes.size, 2), (themes.size_sign, 4)
    recipe = Recipe((*needed, (themes.size, 5)), Recipe.draw("sizes", 0).sizings[:2])
    small, fault = shrink(recipe, find_fault(recipe))
    assert (small.steps, len(small.sizings), fault[0]) == (needed, 1, "the library is wrong")
