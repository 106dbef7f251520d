"""Data at other sizes, and hard values, keep what the test's own data evidently has."""

import unittest

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from parameterized import parameterized

from optest.core.dtypes import FLOAT64
from optest.core.kernel import Sample
from optest.numerics.structure import Structure
from optest.sweeping.resampling import resampled_space
from optest.sweeping.subject import Draft
from optest.sweeping.variations import VARIATIONS, varied
from tests.support.cases import FLOATS, gaussian
from tests.support.properties import seeded_examples
from tests.sweeping.helpers import softmax

X = gaussian(6, 6)
STRUCTURED = [
    ("symmetric", X + X.T, lambda a: np.array_equal(a, a.T)),
    ("lower", np.tril(X), lambda a: not np.triu(a, 1).any()),
    ("strictly_upper", np.triu(X, 1), lambda a: not np.tril(a).any()),
    (
        "causal_mask",
        np.where(np.tri(6), X, -np.inf),
        lambda a: (np.isinf(a) == ~np.tri(len(a), dtype=bool)).all(),
    ),
    ("probabilities", softmax(X), lambda a: np.allclose(a.sum(-1), 1) and (a >= 0).all()),
    ("columns", softmax(X).T.copy(), lambda a: np.allclose(a.sum(0), 1)),
    ("log_probabilities", np.log(softmax(X)), lambda a: np.allclose(np.exp(a).sum(-1), 1)),
    ("unit", X / np.linalg.norm(X, axis=-1, keepdims=True), lambda a: np.allclose((a * a).sum(-1), 1)),
    ("halves", np.tile(X[:, :3], 2), lambda a: np.array_equal(*np.split(a, 2, -1))),
    ("sorted", np.sort(X), lambda a: (np.diff(a) >= 0).all()),
]


def resized(lengths, **inputs):
    sample = Sample("op", inputs, FLOAT64, 0)
    space, draft = resampled_space(lambda attrs: Draft(sample, None, None, ()), None, {})
    return draft({name: lengths.get(size, size) for name, size in space.sizes.items()}, {}).sample.inputs


class TestStructure(unittest.TestCase):
    @parameterized.expand(STRUCTURED)
    def test_at_other_sizes(self, _, array, holds):
        for size in (2, 10):
            made = resized({6: size}, x=array)["x"]
            self.assertEqual(made.shape, (size, size))
            self.assertTrue(holds(made), made)

    @parameterized.expand(STRUCTURED)
    def test_with_hard_values(self, _, array, holds):
        for variation in VARIATIONS:
            made = varied(variation, Sample("op", {"x": array}, FLOAT64, 0), ["x"], {"bound": 0.5})["x"]
            self.assertTrue(holds(made), variation.name)

    @seeded_examples(30)
    @given(st.lists(st.integers(4, 9), min_size=2, max_size=3), st.sampled_from(FLOATS))
    def test_random_data_has_none(self, shape, dtype):
        self.assertEqual(Structure.of(gaussian(*shape, dtype=dtype)), Structure())

    def test_a_positive_definite_matrix_stays_one(self):
        made = resized({6: 40}, x=X @ X.T + np.eye(6))["x"]
        self.assertGreater(np.linalg.eigvalsh(made).min(), 0)

    def test_the_distribution_stays(self):
        made = resized({6: 50}, x=np.abs(X) + 2)["x"]
        self.assertTrue(2 <= made.min() < made.max() <= np.abs(X).max() + 2)
        self.assertGreater(np.unique(made).size, 2000)

    @parameterized.expand([(2,), (100,)])
    def test_labels_stay_in_range(self, classes):
        made = resized({5: 400, 7: classes}, x=gaussian(5, 7), labels=np.array([6, -100, 0, 3, 3]))["labels"]
        self.assertEqual((made.shape, made.min()), ((400,), -100))
        self.assertTrue(0.9 * (classes - 1) <= made.max() < classes)
