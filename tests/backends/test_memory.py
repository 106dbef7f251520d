"""Layouts and guards, for NumPy kernels through all three doors."""

from functools import partial

import ml_dtypes
import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numpy.lib.stride_tricks import as_strided
from parameterized import parameterized

from optest import compare, gradcheck, sweep
from optest.checks.contract import forward_contract
from optest.core.errors import ContractError
from optest.core.kernel import Kernel, Sample
from optest.core.memory import MemoryLayout, block_of
from optest.core.result import Failed
from optest.core.runner import Runner
from optest.numerics.guards import breach, guarded
from tests.backends.helpers import uniform
from tests.support.cases import Case
from tests.support.properties import seeded_examples

DOORS = ["gradcheck", "compare", "OpTest"]
DTYPES = ["float64", "float32", "float16", ml_dtypes.bfloat16, "complex64", "complex128", "int32", "uint8"]


def beyond(array, count):
    """The element ``count`` places after the last of a contiguous array, or if negative, before its first."""
    flat = array.reshape(-1)
    step = array.itemsize * count
    return as_strided(flat[-1:] if count > 0 else flat[:1], (2,), (step,))[1:]


def largest(sign, x, extra):
    """As a wrapper of C would: it copies a strided array, and its comparisons skip NaN on every CPU."""
    if not x.flags.c_contiguous:
        x = np.append(x, np.zeros(extra))[: x.size]
    read = sign * as_strided(x, (x.size + extra,), (x.itemsize,))
    return read[~np.isnan(read)].max()


def square(x):
    return x * x


def square_grad(dout, out, x):
    return 2 * x * dout


@st.composite
def views(draw, dtypes=("float64",)):
    """Sliced, reversed, transposed and perhaps expanded."""
    shape = draw(st.lists(st.integers(1, 4), min_size=1, max_size=4))
    steps = [draw(st.sampled_from([1, 1, 2, -1, 3])) for _ in shape]
    base = uniform(*(1 + n * abs(step) for n, step in zip(shape, steps, strict=True)), low=1, high=9)
    view = base.astype(draw(st.sampled_from(dtypes)))[tuple(slice(None, None, step) for step in steps)]
    start = draw(st.integers(0, 1))
    view = view[(slice(start, None), *(slice(n) for n in shape[1:]))][: shape[0]]
    view = view.transpose(draw(st.permutations(range(view.ndim))))
    return np.broadcast_to(view, (2, *view.shape)) if draw(st.booleans()) else view


def steps_of(array):
    return [stride // array.itemsize for stride, n in zip(array.strides, array.shape, strict=True) if n > 1]


class Doors(Case):
    def check(self, door, forward, backward, x, reference=square, **traits):
        if door == "gradcheck":
            return gradcheck(forward, x, backward=backward, **traits)
        if door == "compare":
            return compare(forward, reference, x, backward=backward, **traits)
        self.use(forward, backward, **traits)
        self.inputs = {"X": x}
        return self.check_grad("X", "Out")


class TestProperties(Doors):
    @seeded_examples(60)
    @given(views(), st.sampled_from(DOORS))
    def test_the_first_call_has_the_layout_and_a_fault_in_it_fails(self, x, door):
        seen, before = [], x.copy()

        def forward(a):
            seen.append(steps_of(a))
            return a * a

        self.assertEqual(self.check(door, forward, square_grad, x).status, "passed")
        self.assertEqual(seen[0], steps_of(x))
        np.testing.assert_array_equal(x, before)
        with self.fails():
            self.check(door, square, lambda d, o, a: (3 if steps_of(a) == steps_of(x) else 2) * a * d, x)

    @seeded_examples(200)
    @given(views(DTYPES), st.sampled_from(["nan", "large"]), st.data())
    def test_a_write_is_a_breach_unless_it_is_to_an_element(self, values, poison, data):
        array = guarded(values, MemoryLayout.of(values), poison)
        np.testing.assert_array_equal(array, values)
        self.assertIsNone(breach(array))
        block = block_of(array)
        near = st.integers(block.lowest - 3, block.lowest + block.layout.span + 3)
        place = data.draw(near | st.integers(0, block.length - 1))
        block.memory()[place] = 100
        is_element = not np.array_equal(array, values)
        self.assertEqual(breach(array) is None, is_element)


class TestGuards(Doors):
    @parameterized.expand([(door, count) for door in DOORS for count in (1, 500, -1)])
    def test_write(self, door, count):
        def forward(x):
            if x.flags.c_contiguous:
                beyond(x, count)[:] = 0
            return x * x

        where = "past the end of" if count > 0 else "before the start of"
        with self.fails(f"forward writes out of bounds, {where} its argument [xX]"):
            self.check(door, forward, square_grad, uniform(4, 5))

    @parameterized.expand([(0, r"dout \(out\)"), (1, r"out \(out\)"), (2, "x")])
    def test_backward_adds_to_memory(self, position, name):
        def backward(*args):
            beyond(args[position], 1)[:] += 1
            return square_grad(*args)

        with self.fails(f"backward writes out of bounds, past the end of its argument {name}"):
            gradcheck(square, uniform(4, 5), backward=backward)

    @parameterized.expand(DOORS)
    def test_work_in_place_has_bounds_too(self, door):
        def forward(x):
            beyond(x, 1)[:] = 0
            return x * x

        with self.fails("writes out of bounds"):
            self.check(door, forward, square_grad, uniform(4, 5), in_place=True, contiguous=True)

    def test_it_is_not_called_again(self):
        def forward(x):
            beyond(x, 1)[:] = 0
            return x * x

        kernel = Kernel("numpy", lambda inputs: {"out": forward(inputs["x"])}, None)
        sample = Sample("square", {"x": uniform(4)}, np.dtype("f8"), 0)
        with self.assertRaises(Failed):
            forward_contract(Runner(kernel, sample)).first_call()
        with self.assertRaisesRegex(ContractError, "writes out of bounds"):
            Runner(kernel, sample).outputs(sample.inputs)

    def test_write_into_gaps(self):
        def forward(x):
            as_strided(x, (2,), (x.itemsize,))[1] = 0
            return x * x

        with self.fails("into the gaps of its argument x"):
            gradcheck(forward, uniform(20)[::2], backward=square_grad)

    @parameterized.expand(
        [
            ("times_zero", lambda x: x * x + 0 * beyond(x, 1)),
            ("before", lambda x: x * x + 0 * beyond(x, -1)),
        ]
    )
    def test_read(self, _, kernel):
        forward = lambda x: kernel(x) if x.flags.c_contiguous else x * x
        for door in DOORS:
            with self.subTest(door), self.fails("forward reads out of bounds of [xX]"):
                self.check(door, forward, square_grad, uniform(4, 5))

    @parameterized.expand([(door, sign) for door in DOORS for sign in (1, -1)])
    def test_an_unmasked_block_that_skips_nan(self, door, sign):
        def forward(x, extra):
            return x * x * (largest(sign, x, 0) / largest(sign, x, extra))

        result = self.check(door, partial(forward, extra=0), square_grad, uniform(4, 5))
        self.assertEqual(result.status, "passed")
        with self.fails("forward reads out of bounds of [xX]"):
            self.check(door, partial(forward, extra=12), square_grad, uniform(4, 5))

    @parameterized.expand(DOORS)
    def test_a_maximum_that_reads_one_too_many(self, door):
        def check(extra):
            forward, backward = lambda x: largest(1, x, extra), lambda d, o, x: d * (x == o)
            return self.check(door, forward, backward, uniform(4, 5), reference=np.max)

        self.assertEqual(check(0).status, "passed")
        with self.fails("forward reads out of bounds of [xX]"):
            check(1)

    def test_a_tight_budget_goes_to_the_values(self):
        x = uniform(4, 5).astype("float32")
        result = compare(np.sum, np.sum, x, backward=lambda d, o, x: d + 0 * x, max_calls=4)
        self.assertEqual(result.status, "passed")

    def test_read_names_the_argument(self):
        forward = lambda x, w: x * w + 0 * beyond(w, 1)
        args, backward = (uniform(6), uniform(6, seed=1)), lambda d, o, x, w: (d * w, d * x)
        with self.fails("reads out of bounds of w\n"):
            gradcheck(forward, args, backward=backward, contiguous=True)

    def test_a_masked_read_is_right(self):
        forward = lambda x: x * x + np.where(False, beyond(x, 1), 0)
        result = gradcheck(forward, uniform(4, 5), backward=square_grad, contiguous=True)
        self.assertEqual(result.status, "passed")


class TestConstants(Case):
    @parameterized.expand([("forward",), ("backward",)])
    def test_a_keyword_has_guards(self, direction):
        memory = np.ones(10)

        def product(now, x, w):
            if now == direction:
                beyond(w["scale"], 1)[...] = 0
            return x * w["scale"]

        fn, backward = lambda x, *, w: product("forward", x, w), lambda d, o, x, w: product("backward", d, w)
        call = uniform(4, 5), {"w": {"scale": memory[:5]}}
        with self.fails(f"{direction} writes out of bounds, past the end of its argument w"):
            gradcheck(fn, *call, backward=backward)
        with self.fails(f"{direction} writes out of bounds"):
            compare(fn, lambda x, w: x * w["scale"], *call, backward=backward)
        self.assertTrue(memory.all())

    def test_a_workspace_is_a_copy_in_its_layout(self):
        scratch = np.zeros((5, 4)).T

        def fn(x, *, work, same):
            assert work is same and work.strides == scratch.strides
            return np.multiply(x, x, out=work).copy()

        result = gradcheck(fn, uniform(4, 5), {"work": scratch, "same": scratch}, backward=square_grad)
        self.assertEqual((result.status, scratch.any()), ("passed", False))

    @parameterized.expand([("compare", compare), ("sweep", partial(sweep, max_cases=1))])
    def test_the_reference_does_not_fill_the_kernels_buffer(self, _, check):
        def reference(x, out):
            return np.add(x, x, out=out)

        def short(x, out):
            out[:-1] = 2 * x[:-1]
            return out

        with self.fails("in the last row"):
            check(short, reference, (uniform(4, 5),), kwargs={"out": np.zeros((4, 5))})

    def test_integers_that_are_all_zero(self):
        def clearing(counts):
            beyond(counts, 1)[...] = 0
            return counts + 1

        for kernel, verb in ((clearing, "writes"), (lambda n: n + 1 + beyond(n, 1), "reads")):
            with self.fails(f"{verb} out of bounds"):
                compare(kernel, lambda n: n + 1, np.zeros(6, "int32"), contiguous=True)


class TestAsGiven(Doors):
    @parameterized.expand(DOORS)
    def test_a_refused_layout_warns(self, door):
        def forward(x):
            if not x.flags.c_contiguous:
                raise ValueError("must be contiguous")
            return x * x

        x = uniform(4, 5).T
        with self.weak("refused the memory layout of [xX] as given .ValueError: must be contiguous"):
            self.check(door, forward, square_grad, x)
        self.assertEqual(self.check(door, forward, square_grad, x, contiguous=True).status, "passed")

    def test_a_kernel_that_ignores_the_given_strides(self):
        flat = lambda a: as_strided(a, (a.size,), (a.itemsize,)).reshape(a.shape) ** 2
        for x in (uniform(4, 5).T, uniform(4, 6)[:, :5], np.broadcast_to(uniform(5), (4, 5))):
            with self.subTest(x.strides), self.fails("Honour the strides"):
                gradcheck(flat, x, backward=square_grad)

    @parameterized.expand(DOORS)
    def test_subclass_and_attributes(self, door):
        class Tagged(np.ndarray):
            pass

        x = uniform(4, 5).view(Tagged)
        x.factor = 2
        backward = lambda dout, out, a: getattr(a, "factor", 2) * np.asarray(a) * dout
        self.assertEqual(self.check(door, square, backward, x).status, "passed")
        x.factor = 3
        with self.fails():
            self.check(door, square, backward, x)

    def test_masked_array(self):
        x = np.ma.masked_greater(uniform(4, 5), 1)
        backward = lambda dout, out, a: dout * ~a.mask
        self.assertEqual(gradcheck(lambda a: a.sum(), x, backward=backward).status, "passed")
        with self.fails():
            gradcheck(lambda a: a.sum(), x, backward=lambda dout, out, a: dout * np.ones(a.shape))

    def test_what_cannot_be_kept_warns(self):
        with self.weak("x is byte-swapped"):
            gradcheck(square, uniform(4, 5).astype(np.dtype("f8").newbyteorder()), backward=square_grad)
        record = np.ones(9, [("flag", "u1"), ("value", "f8")])
        with self.weak("x is not aligned"):
            gradcheck(square, record["value"], backward=square_grad)

    def test_ops_take_any_layout(self):
        self.op_type, self.inputs = "softmax", {"X": uniform(5, 4).T[::-1]}
        self.assertEqual(self.check_grad("X", "Out").status, "passed")
