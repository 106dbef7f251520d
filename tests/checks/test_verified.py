"""A check that compared nothing says so, and one that lost a wider run says why."""

from itertools import product

import numpy as np
from parameterized import parameterized

from optest import compare, gradcheck
from tests.support.cases import FLOATS, Case, Verdicts, gaussian, square, square_grad, uniform
from tests.support.markers import needs
from tests.zoo.noisy import usual
from tests.zoo.specimen import times

X = gaussian(4, 5)


def sin_grad(g, y, x):
    return g * np.cos(x)


class TestCounts(Verdicts):
    @parameterized.expand(FLOATS)
    def test_every_element_of_a_plain_pass(self, dtype):
        args = gaussian(4, 5, dtype=dtype), gaussian(5, dtype=dtype)
        backward = usual(lambda g, y, x, w: (g * w, (g * x).sum(0)))
        result = self.gives("passed", lambda x, w: x * w, args, backward=backward)
        self.assertEqual(result.verified, {"x@GRAD": 20, "w@GRAD": 5})

    def test_outputs_and_gradients_of_a_comparison(self):
        result = self.gives("passed", lambda x: np.sin(x), np.sin, X, check=compare, backward=sin_grad)
        self.assertEqual(result.verified, {"out": 20, "x@GRAD": 20})

    def test_not_those_whose_output_is_nan(self):
        x = np.r_[-1.0, -2.0, uniform(8)]
        result = self.gives(
            "weak", lambda x: np.log(x), x, backward=lambda g, y, x: g / x, saying="2 of 10 elements"
        )
        self.assertEqual(result.verified, {"x@GRAD": 8})


class TestNothingCompared(Verdicts):
    @parameterized.expand([(dtype, str(value)) for dtype in FLOATS for value in (np.nan, np.inf)])
    def test_no_finite_output(self, dtype, value):
        forward, x = lambda x: x + x.dtype.type(value), gaussian(4, 5, dtype=dtype)
        self.gives("weak", forward, x, backward=lambda g, y, x: g + g, saying="no output is finite")

    def test_one_of_two_outputs_is_nan(self):
        forward = lambda x: (np.sin(x), x * np.nan)
        backward = lambda g, y, x: g[0] * np.cos(x) + 7 * g[1]
        self.gives("weak", forward, X, backward=backward, saying=r"no element of out\[1\] is finite")

    def test_a_reference_that_is_nan_too(self):
        lost = lambda x: x * np.nan
        with self.assertRaisesRegex(ValueError, "the reference is not finite"):
            compare(lost, lost, X)

    @parameterized.expand(FLOATS)
    def test_an_ignored_argument(self, dtype):
        args = gaussian(4, 5, dtype=dtype), gaussian(5, dtype=dtype)
        forward, backward = lambda x, w: x + x, lambda g, y, x, w: (g + g, np.zeros_like(w))
        result = self.gives("weak", forward, args, backward=backward, saying="do not change with w")
        self.assertEqual(result.verified, {"x@GRAD": 20, "w@GRAD": 0})
        self.gives("passed", forward, args, backward=backward, inputs_to_check="x")

    def test_inputs_where_the_gradient_is_zero(self):
        relu, backward = lambda x: np.maximum(x, 0), lambda g, y, x: 5 * g * (x > 0)
        self.gives("weak", relu, -uniform(9), backward=backward, saying="zero at these inputs")

    @parameterized.expand([(np.floor,), (np.sign,)])
    def test_a_step_function_has_a_zero_gradient_by_right(self, forward):
        self.gives("passed", forward, X, backward=lambda g, y, x: 0 * g)
        self.gives("failed", forward, X, backward=lambda g, y, x: g)

    @needs("torch")
    def test_a_function_that_uses_the_original_tensor(self):
        import torch

        x = torch.tensor(X)
        self.gives("weak", lambda _: x.sin(), x, saying="do not change")


class TestGivenValues(Case):
    def setUp(self):
        self.use_square()
        self.x = self.inputs["X"]

    def test_a_zero_cotangent(self):
        zeros = [np.zeros_like(self.x)]
        with self.weak("zero throughout"):
            self.check_grad("X", "Out", user_defined_grad_outputs=zeros, user_defined_grads=zeros)

    def test_a_cotangent_that_is_not_finite(self):
        with self.assertRaisesRegex(ValueError, "must be finite"):
            self.check_grad("X", "Out", user_defined_grad_outputs=[self.x * np.nan])

    @parameterized.expand(
        [("all", slice(None), "nothing was compared"), ("some", slice(1), "5 of 20 elements")]
    )
    def test_expected_gradients_that_are_nan(self, _, rows, text):
        self.use(square, square_grad(), numerically_differentiable=False)
        expected = 2 * self.x / self.x.size
        self.check_grad("X", "Out", user_defined_grads=[expected])
        expected[rows] = np.nan
        with self.weak(text):
            self.check_grad("X", "Out", user_defined_grads=[expected])

    def test_outputs_that_are_nan_on_both_sides(self):
        self.use(lambda x: x * np.nan)
        self.outputs = {"Out": self.x * np.nan}
        with self.weak("nothing was compared"):
            self.check_output(equal_nan=True)


class TestMisspeltDeclarations(Case):
    def setUp(self):
        self.use(lambda x, *, gain=1.0: gain * x, lambda g, y, x, *, gain=1.0: gain * g)
        self.inputs, self.reference = {"X": X}, lambda x, *, gain: gain * x

    @parameterized.expand(
        [
            ("attr", {"gain": 2.0}, "attrs"),
            ("attributes", {"gain": 2.0}, "attrs"),
            ("op_attrs", {"gain": 2.0}, "attrs"),
            ("_attrs", {"gain": 2.0}, "attrs"),
            ("Attrs", {"gain": 2.0}, "attrs"),
            ("output", {"Out": X}, "outputs"),
            ("ouputs", {"Out": X}, "outputs"),
            ("dtyp", "float16", "dtype"),
        ]
    )
    def test_it_is_named(self, name, value, meant):
        setattr(self, name, value)
        with self.weak(f"sets {name}, which no check reads; did you mean {meant}"):
            self.check_output()

    def test_a_reference(self):
        self.refrence, self.reference, self.outputs = self.reference, None, {"Out": X}
        with self.weak("did you mean reference"):
            self.check_output()

    @parameterized.expand(
        [("attr", {"colour": 1}), ("options", {"gain": 2.0}), ("out_dtype", "float16"), ("output", X)]
    )
    def test_the_tests_own_attributes_are_left_alone(self, name, value):
        setattr(self, name, value)
        self.assertEqual(self.check_output().status, "passed")

    def test_not_where_its_values_were_passed_on(self):
        self.attr = {"gain": 2.0}
        self.attrs = dict(self.attr)
        self.assertEqual(self.check_grad("X", "Out").status, "passed")


def only_in_float32(error, backward=sin_grad):
    def run(g, y, x):
        if x.dtype != np.float32:
            raise error
        return backward(g, y, x)

    return run


class TestErrorsOfWiderRuns(Verdicts):
    x = X.astype(np.float32)

    def test_a_refusal_is_kept_and_shown(self):
        backward = only_in_float32(TypeError("float32 only"))
        result = self.gives("passed", np.sin, self.x, backward=backward, saying="TypeError: float32 only")
        self.assertRegex(result.refusals[0], r"in float64 the kernel raised TypeError.*test_verified.py:\d+")

    def test_in_a_failure_too(self):
        backward = only_in_float32(TypeError("float32 only"), lambda g, y, x: g)
        self.gives("failed", np.sin, self.x, backward=backward, saying="TypeError: float32 only")

    @parameterized.expand([(NameError("name 'coss' is not defined"),), (ImportError("no module"),)])
    def test_an_error_that_is_no_refusal_warns(self, error):
        self.gives("weak", np.sin, self.x, backward=only_in_float32(error), saying=type(error).__name__)
        self.gives("passed", np.sin, self.x, backward=only_in_float32(error), dtypes=["float32"])

    @parameterized.expand(
        [
            (MemoryError(),),
            (OSError("Cannot allocate memory"),),
            (RuntimeError("cuDNN error: CUDNN_STATUS_MAPPING_ERROR"),),
            (RuntimeError("CUDA error: an illegal memory access was encountered"),),
            (RuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate"),),
        ]
    )
    def test_a_fatal_error_ends_the_check_at_any_call(self, error):
        def forward(x):
            if not next(works):
                raise type(error)(*error.args)
            return np.sin(x)

        for factor, calls in product((1, 2), range(7)):
            works = iter([True] * calls + [False, "unused"])
            with self.assertRaises(type(error)):
                gradcheck(forward, self.x, backward=times(sin_grad, factor))
            self.assertEqual(list(works), ["unused"])

    def test_a_known_failure_outlives_a_fatal_error_in_the_search_for_its_cause(self):
        wrong, calls = lambda g, y, x: 2 * g * np.cos(x), []
        self.gives("failed", lambda x: calls.append(x) or np.sin(x), X, backward=wrong)
        left = iter(calls[1:])

        def forward(x):
            if next(left, None) is None:
                raise MemoryError
            return np.sin(x)

        self.gives("failed", forward, X, backward=wrong, saying="search for a cause ended with MemoryError")
