from dataclasses import replace

import numpy as np
from parameterized import parameterized

from optest.numerics.blocks import by_blocks
from optest.numerics.dot_test import SMALL_GAIN, Differences
from tests.numerics.helpers import Quiet, data, linearized

SHAPE, NOISE = (6, 20, 50), 1e-3


class TestBlocks(Quiet):
    def blocks(self, linear, out_shape, adjoint=None):
        """``linear`` is its own adjoint, unless another is given. Its differences get noise."""
        backward = lambda v, x: (adjoint or linear)(v.reshape(out_shape)).ravel()
        at = linearized(lambda x: linear(x.reshape(SHAPE)), backward, data(np.prod(SHAPE)))
        at = replace(at, function=replace(at.function, input_shapes=[SHAPE], output_shapes=[out_shape]))
        direction, count = at.stream.signed(at.point.x.size), at.point.y.size
        change = at.function.value(direction) + data(count, -NOISE, NOISE, seed=1)
        differences = Differences(at, direction, change, np.full(count, NOISE))
        test = differences.weighted_test(at.stream.signed(count), SMALL_GAIN)
        self.assertLess(test.error_ratio, 1)
        return by_blocks(differences, test, 0)

    @parameterized.expand(
        [
            ("elements", lambda x: 2 * x, 6000),
            ("rows", lambda x: x[..., ::-1], 120),
            ("columns", lambda x: x[::-1, ::-1], 50),
            ("none", lambda x: x[::-1, ::-1, ::-1], 1),
        ]
    )
    def test_the_finest_blocks_that_agree(self, _, linear, count):
        found = self.blocks(linear, SHAPE)
        self.assertEqual((found.agreeing, found.worst), (count, None))

    def test_axes_may_be_merged_or_moved(self):
        merged = self.blocks(lambda x: x.sum(-1).ravel(), (120,), lambda v: v.repeat(50))
        moved = self.blocks(lambda x: x.sum(0).T, (50, 20), lambda v: np.broadcast_to(v.T, SHAPE))
        self.assertEqual((merged.agreeing, moved.agreeing), (120, 50))

    def test_a_row_that_the_whole_test_passes(self):
        factor = np.ones(SHAPE)
        factor[4, 7, 9] = 1.15
        worst = self.blocks(lambda x: x[..., ::-1], SHAPE, lambda v: factor * v[..., ::-1]).worst
        self.assertGreater(worst.error_ratio, 1)
        self.assertEqual(np.argwhere(worst.cotangent.reshape(SHAPE).any(-1)).tolist(), [[4, 7]])
