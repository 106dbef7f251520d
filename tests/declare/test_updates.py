"""An argument that an op's kernel and the test's reference both update is compared."""

import numpy as np
from parameterized import parameterized

from optest import compare
from tests.support.cases import FLOATS, Case, statuses, uniform
from tests.support.markers import needs


def step(rate=0.25, skips=lambda x: False):
    def forward(x, mean):
        if not skips(x):
            mean += rate * (x - mean)
        return 2 * x

    return forward


def step_grad(dout, out, x, mean):
    return 2 * dout, None


class TestUpdates(Case):
    def setUp(self):
        self.inputs, self.reference = {"X": uniform(4, 5), "Mean": uniform(4, 5)}, step()

    def declare(self, forward, backward=None, in_place=True):
        return self.use(forward, backward, inputs=["X", "Mean"], in_place=in_place)

    @parameterized.expand([(dtype, in_place) for dtype in FLOATS for in_place in (True, ["Mean"])])
    def test_check_output(self, dtype, in_place):
        self.dtype, before = dtype, self.inputs["Mean"].copy()
        self.declare(step(), in_place=in_place)
        self.assertEqual(self.check_output().verified, {"Out": 20, "Mean (updated)": 20})
        self.declare(step(0.5), in_place=in_place)
        with self.fails(r"Mean \(updated\)"):
            self.check_output()
        with self.fails(r"Mean \(updated\)"):
            self.check_output_with_place("cpu")
        np.testing.assert_array_equal(self.inputs["Mean"], before)

    def test_a_forgotten_update(self):
        self.declare(lambda x, mean: 2 * x, step_grad)
        for check in (self.check_output, lambda: self.check_edges("X")):
            with self.weak(r"the reference overwrites Mean, and the kernel does not.*in_place=\['Mean'\]"):
                check()
        self.declare(lambda x, mean: 2 * x, in_place=["Mean"])
        with self.fails(r"Mean \(updated\)"):
            self.check_output()

    def test_an_implementation_that_neither_declares_nor_makes_the_update(self):
        self.declare(step(), in_place=["Mean"]).implementation("pure")(lambda x, mean: 2 * x)
        for chosen in (None, "pure"):
            with self.weak("the reference overwrites Mean, and the kernel does not"):
                self.assertEqual(statuses(self.check_output(implementations=chosen))["pure"], "weak")

    def test_an_update_that_the_dtype_rounds_away(self):
        self.dtype, self.reference = "float16", step(1e-6)
        self.declare(step(1e-6))
        self.assertEqual(self.check_output().status, "passed")
        self.declare(step())
        with self.fails(r"Mean \(updated\)"):
            self.check_output()

    def test_a_result_in_a_keyword_is_not_passed_in_silence(self):
        def scale(by):
            return lambda x, out: (np.multiply(x, by, out=out), 0)[1]  # a status, as from C

        x = uniform(4, 5)
        with self.weak("the reference writes into out, which was not compared"):
            self.assertEqual(len(compare(scale(3), scale(2), x, {"out": np.zeros_like(x)}).weaknesses), 1)
        with self.fails(r"out \(updated\)"):
            compare(scale(3), scale(2), (x, np.zeros_like(x)))

    def test_scratch_space_of_the_kernel_alone(self):
        self.declare(step())
        self.reference = lambda x, mean: 2 * x
        self.assertEqual(self.check_output().outputs, ("Out",))

    @parameterized.expand([(False,), (["dout"],)])
    def test_no_extra_call_unless_an_input_may_be_overwritten(self, in_place):
        def calls(reference):
            made = []
            self.declare(lambda x, mean: made.append("kernel") or 2 * x, in_place=in_place)
            self.reference = lambda x, mean: made.append("reference") or reference(x, mean)
            self.assertEqual(self.check_output().calls, made.count("kernel"))
            return made

        self.assertEqual(calls(step())[0], "kernel")

    @parameterized.expand([(None,), (step_grad,)])
    def test_sweeps(self, backward):
        self.declare(step(), backward)
        self.assertEqual(self.check_sweep("X", max_cases=40).status, "passed")
        self.assertEqual(self.check_edges("X").status, "passed")
        self.declare(step(skips=lambda x: x.size == 1 or 1 in x.shape), backward)
        with self.fails(r"Mean \(updated\)"):
            self.check_sweep("X", max_cases=40)
        self.declare(step(skips=lambda x: not x.any()), backward)
        with self.fails(r"Mean \(updated\)"):
            self.check_edges("X")

    @parameterized.expand([("torch",), ("paddle",)])
    @needs("torch", "paddle")
    def test_each_implementation(self, framework):
        def kernel(rate):
            return lambda x, mean: (mean.add_(rate * (x - mean)), 2 * x)[1]

        self.dtype, op = "float32", self.declare(step())
        op.implementation("right", framework=framework, in_place=True)(kernel(0.25))
        self.assertEqual(statuses(self.check_output()), {"numpy": "passed", "right": "passed"})
        op.implementation("wrong", framework=framework, in_place=True)(kernel(0.3))
        with self.fails(r"wrong\]: Mean \(updated\)"):
            self.check_output()

    @needs("torch")
    def test_a_reference_in_a_framework(self):
        import torch

        self.inputs = {name: torch.tensor(array).float() for name, array in self.inputs.items()}
        self.reference = lambda x, mean: (mean.lerp_(x, 0.25), 2 * x)[1]
        self.declare(step())
        self.assertIn("Mean (updated)", self.check_output().outputs)
        self.declare(step(0.3))
        with self.fails(r"Mean \(updated\)"):
            self.check_output()

    @needs("torch")
    def test_a_python_api_may_be_the_pure_form_of_the_op(self):
        self.declare(step(), in_place=["Mean"])
        self.python_api, self.python_api_framework = lambda x, mean: 2 * x, "torch"
        with self.weak("the reference overwrites Mean"):
            self.assertEqual(statuses(self.check_output()), {"numpy": "passed", "python_api": "weak"})
