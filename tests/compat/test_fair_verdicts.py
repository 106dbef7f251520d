"""Right results that differ from the expected ones: in the order of ties, or by what a dtype has lost."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from parameterized import parameterized

from optest import compare, get_op
from tests.compat.test_python_api import resolve
from tests.support.cases import Case, uniform
from tests.support.markers import needs
from tests.support.properties import seeded_examples


def smallest(x, k=3, axis=-1, last_first=False):
    order = np.argsort(x, axis, kind="stable")
    if last_first:
        order = x.shape[axis] - 1 - np.argsort(np.flip(x, axis), axis, kind="stable")
    indices = np.take(order, range(k), axis)
    return np.take_along_axis(x, indices, axis), indices


class TestTiedIndices(Case):
    def declare(self, forward, x, expected):
        self.use(forward, outputs=["Out", "Indices"])
        self.inputs, self.outputs = {"X": x}, dict(zip(["Out", "Indices"], expected, strict=True))

    @seeded_examples(25)
    @given(st.lists(st.integers(4, 6), min_size=1, max_size=3), st.integers(2, 3), st.data())
    def test_any_order_passes_and_another_element_fails(self, shape, k, data):
        axis = data.draw(st.integers(0, len(shape) - 1))
        x = np.random.default_rng(k).integers(1, 3, shape).astype(data.draw(st.sampled_from("dfei")))
        np.moveaxis(x, axis, 0)[0] = 9
        self.declare(lambda x: smallest(x, k, axis, last_first=True), x, smallest(x, k, axis))
        self.assertEqual(self.check_output().status, "passed")
        self.outputs["Indices"].flat[0] = 0
        with self.fails("Indices is wrong"):
            self.check_output()

    def test_an_index_may_not_repeat(self):
        x = np.array([[1.0, 1, 1, 5]])
        self.declare(lambda x: (x[:, :3], np.array([[0, 0, 2]])), x, smallest(x))
        with self.fails("Indices is wrong"):
            self.check_output()

    def test_integers_that_are_no_indices(self):
        x = np.array([[0.0, 0, 0, 5]])
        self.declare(lambda x: (x.sum(1), np.array([2])), x, (x.sum(1), np.array([1])))
        with self.fails("Indices is wrong"):
            self.check_output()

    def test_an_axis_that_is_reduced(self):
        x = np.array([[2.0, 1, 1], [3, 3, 4]])
        self.declare(lambda x: (x.min(1), np.array([2, 1])), x, (x.min(1), x.argmin(1)))
        with self.weak("Indices breaks the ties of X otherwise"):
            self.assertEqual(self.check_output().allowances, ("tied indices",))

    def test_a_whole_sort_may_have_to_be_stable(self):
        x = np.array([2.0, 1, 1])
        self.declare(lambda x, *, stable=False: smallest(x, last_first=True), x, smallest(x))
        with self.weak("breaks the ties"):
            self.check_output()
        self.attrs = {"stable": True}
        with self.fails("Indices is wrong"):
            self.check_output()

    @needs("torch")
    def test_compare(self):
        import torch

        x = torch.rand(200, 20).bfloat16()
        reference = lambda x: tuple(t[:, :10] for t in x.sort(descending=True, stable=True))
        result = compare(lambda x: tuple(x.topk(10)), reference, [x], modes=[])
        self.assertEqual((result.status, result.allowances), ("passed", ("tied indices",)))
        with self.fails(r"out\[1\] is wrong"):
            compare(lambda x: (x.topk(10)[0], x.topk(10)[1].flip(1)), reference, [x], modes=[])


class TestCast(Case):
    @parameterized.expand([("float32", "float64", 1e-4), ("float16", "float32", 0.02)])
    def test_widening(self, source, target, too_much):
        x = uniform(4, 8)
        self.op_type, self.attrs = "cast", {"in_dtype": source, "out_dtype": target}
        self.inputs, self.outputs = {"X": x.astype(source)}, {"Out": x.astype(target)}
        self.assertEqual(self.check_output().status, "passed")
        self.outputs = {"Out": x.astype(target) * (1 + too_much)}
        with self.fails():
            self.check_output()

    def test_values_made_after_the_rounding_loosen_nothing(self):
        self.use(lambda x: x.astype("float32") * np.float32(1.001), exact=["X"])
        x = uniform(20).astype("float16")
        self.inputs, self.outputs = {"X": x}, {"Out": x.astype("float32")}
        with self.fails():
            self.check_output()

    def test_exact_inputs_beside_the_data_loosen_nothing(self):
        self.use(np.add, inputs=["X", "Label"], exact=["Label"])
        x, label = uniform(5), np.float16([0, 1, 2, 3, 4])
        self.inputs, self.outputs = {"X": x, "Label": label}, {"Out": x + label + 1e-6}
        with self.fails():
            self.check_output()

    @needs("paddle")
    def test_paddles_dtypes_as_attrs(self):
        codes = resolve("paddle.base.core.VarDesc.VarType")
        names = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64"
        cases = [(resolve(f"paddle.{name}"), name) for name in names.split()]
        for dtype, name in [
            *cases,
            (codes.INT16, "int16"),
            (codes.BF16, "bfloat16"),
            (codes.FP64, "float64"),
        ]:
            self.assertEqual(get_op("cast")(np.ones(2), in_dtype=6, out_dtype=dtype).dtype.name, name)


class TestFloat32Attrs(Case):
    def setUp(self):
        self.op_type, self.attrs, self.inputs = "elu", {"alpha": 0.3}, {"X": -uniform(4, 8)}
        self.outputs = {"Out": 0.3 * np.expm1(self.inputs["X"])}

    def test_it_warns_and_says_so(self):
        self.python_api = lambda x, alpha: float(np.float32(alpha)) * np.expm1(x)
        with self.weak("keeps alpha=0.3 as float32"):
            self.check_output()

    @parameterized.expand(
        [
            ("arithmetic_on_it", lambda x, a=0.1: x * float(1 - np.float32(a)), lambda x: x * 0.9),
            (
                "magnified",
                lambda x, a=30.1: (x - 9) ** 2 * np.exp(float(np.float32(a)) * 9),
                lambda x: (x - 9) ** 2 * np.exp(30.1 * 9),
            ),
        ]
    )
    def test_a_default_of_the_function(self, _, api, formula):
        self.op_type, self.attrs, self.python_api = "with_a_default", {}, api
        self.outputs = {"Out": formula(self.inputs["X"])}
        with self.weak("keeps a=.* as float32"):
            self.check_output()

    @parameterized.expand(
        [
            ("as_large_an_error", lambda x, alpha: alpha * np.expm1(x) * (1 + 4e-8)),
            ("another_beside_it", lambda x, alpha: float(np.float32(alpha)) * np.expm1(x) * (1 + 1e-6)),
            ("input_in_float32", lambda x, alpha: alpha * np.expm1(np.float32(x)).astype(x.dtype)),
        ]
    )
    def test_it_excuses_nothing_else(self, _, api):
        self.python_api = api
        with self.fails("python_api"):
            self.check_output()

    @needs("paddle")
    def test_paddle(self):
        self.python_api = resolve("paddle.nn.functional.elu")
        with self.weak("keeps alpha=0.3 as float32"):
            self.check_output()
        self.attrs, self.outputs = {"alpha": 0.5}, None
        self.assertEqual(self.check_output().status, "passed")
