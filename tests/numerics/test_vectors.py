"""Random streams, packing, memory layouts and sizes."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

from optest.core.dtypes import COMPLEXES, FLOATS
from optest.numerics.layouts import same_bits, strided
from optest.numerics.packing import Packing
from optest.numerics.sizes import all_finite, norm, typical
from optest.numerics.streams import WINDOW, Stream
from tests.numerics.helpers import Quiet, data, quick

SPECS = st.tuples(array_shapes(min_dims=0, max_dims=4, min_side=0), st.sampled_from(FLOATS + COMPLEXES))


def filled(shape, dtype):
    return np.asarray(data(shape) * (1 - 2j if dtype.kind == "c" else 1)).astype(dtype)


class TestStreams(Quiet):
    def test_a_draw_in_one_stage_changes_nothing_in_another(self):
        first, second = Stream(3), Stream(3)
        first.of("noise").signed(10)
        first.salt()
        np.testing.assert_array_equal(first.of("witness").signed(9), second.of("witness").signed(9))

    def test_seeds_stages_and_successive_draws_differ(self):
        stream = Stream(3)
        sources = Stream(4).of("a"), stream.of("a"), stream.of("a"), stream.of("b")
        self.assertEqual(len({source.signed(9).tobytes() for source in sources}), 4)

    def test_values_have_both_signs_and_are_never_small(self):
        values = Stream(0).signed(3 * WINDOW + 1)
        self.assertEqual(values.size, 3 * WINDOW + 1)
        self.assertTrue(((np.abs(values) >= 0.5) & (np.abs(values) <= 1)).all())
        self.assertLess(abs(values.mean()), 0.02)


class TestPacking(Quiet):
    @quick
    @given(st.lists(SPECS, min_size=1, max_size=3))
    def test_arrays_come_back_and_each_entry_is_located(self, specs):
        arrays = {f"X{i}": filled(*spec) for i, spec in enumerate(specs)}
        packing = Packing(arrays, arrays)
        vector = packing.pack(arrays)
        for name, array in packing.unpack(vector).items():
            self.assertTrue(same_bits(array, arrays[name]))
        for entry in range(0, vector.size, 7):
            name, index, half = packing.locate(entry)
            value = complex(arrays[name][index])
            self.assertEqual(vector[entry], value.imag if half == "imaginary" else value.real)


class TestLayouts(Quiet):
    @quick
    @given(SPECS)
    def test_a_strided_copy_has_the_same_values_in_other_places(self, spec):
        array = filled(*spec)
        self.assertTrue(same_bits(strided(array), array))
        if array.size > 1:
            self.assertFalse(strided(array).flags.forc)
            self.assertGreaterEqual(strided(array).base.size, array.size)

    def test_bits_are_compared_to_the_last_element(self):
        array = np.full((300, 300), np.nan)
        other = strided(array)
        self.assertTrue(same_bits(array, other))
        other[-1, -1] = 0
        self.assertFalse(same_bits(array, other))


class TestSizes(Quiet):
    def test_the_typical_size_ignores_zeros_and_what_is_not_finite(self):
        self.assertEqual(typical(np.array([0, 0, 0, np.inf, np.nan, -1, 2, -9])), 2)
        self.assertEqual(typical(np.r_[0, 5, np.zeros(10_000)]), 5)
        self.assertEqual(typical(np.zeros(3)), 0)

    @quick
    @given(st.integers(-300, 300))
    def test_a_norm_neither_overflows_nor_underflows(self, power):
        values = np.array([3.0, -4.0]) * 10.0**power
        self.assertAlmostEqual(norm(values) / 10.0**power, 5)
        self.assertTrue(all_finite(values))
