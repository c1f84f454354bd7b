"""Masks of every strength and narrow types, on the emulator."""

import pytest
from emulated import Library

from exact_cases import CASES, write
from test_exact import GRADIENTS, get_gradients


@pytest.mark.parametrize("name", CASES)
def test_as_onnxruntime(name, tmp_path):
    path, feed, expected, tolerance = write(name, tmp_path)
    Library(path).check(feed, {"y": expected}, tolerance)


@pytest.mark.parametrize("name", GRADIENTS)
def test_gradients_of_queries_that_see_nothing(name, tmp_path):
    path, feed, expected = get_gradients(name, tmp_path)
    Library(path).check(feed, expected)
