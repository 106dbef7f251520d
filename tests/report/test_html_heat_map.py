"""Heat maps of tensors of any shape and content."""

import unittest

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes
from parameterized import parameterized

from optest import Result
from optest.core.result import Failure
from optest.report.html_heat_map import MOST_COLUMNS, MOST_ROWS, heat_map, picture
from tests.support.properties import seeded_examples


def map_of(errors):
    failure = Failure("formula", "wrong", "X")
    return heat_map(Result("gradient", "op", "float32", "numpy", ("X",), failure=failure), errors)


class TestHeatMap(unittest.TestCase):
    @seeded_examples(30)
    @given(array_shapes(min_dims=0, max_dims=2, max_side=500), st.integers(0, 10**6))
    def test_one_wrong_element_shows_in_its_place(self, shape, position):
        errors = np.zeros(shape)
        errors.flat[position % errors.size] = 3
        heat = map_of(errors)
        row, column = divmod(position % errors.size, shape[-1] if shape else 1)
        self.assertEqual(
            np.argwhere(heat.cells == 3).tolist(), [[row // heat.block[0], column // heat.block[1]]]
        )
        self.assertTrue(heat.cells.shape[0] <= MOST_ROWS and heat.cells.shape[1] <= MOST_COLUMNS)

    @parameterized.expand(
        [
            ("scalar", np.array(2.0)),
            ("zeros", np.zeros(5)),
            ("all_nan", np.full((2, 2), np.nan)),
            ("huge", np.array([1.7e308, 0, np.inf])),
            ("five_axes", np.ones((2, 3, 4, 5, 300), np.float16)),
        ]
    )
    def test_picture(self, _, errors):
        heat = map_of(errors)
        self.assertEqual(picture(heat)[:4], b"\x89PNG")
        self.assertEqual("NaN" in heat.caption, not np.isfinite(errors).all())

    def test_an_empty_tensor_has_no_map(self):
        self.assertIsNone(map_of(np.zeros((0, 3))))
