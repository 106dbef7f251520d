"""The benchmarks run, and each checker in them can both pass and fail. Nothing here is timed."""

import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

from parameterized import parameterized

from benchmarks import workloads
from benchmarks.checkers import PEERS, with_optest
from tests.support.markers import needs, slow
from tests.zoo.specimen import times


def output_of(*arguments):
    command = [sys.executable, "-m", *arguments]
    return subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True)


class TestBenchmarks(unittest.TestCase):
    def assert_tells_right_from_wrong(self, checker):
        linear = workloads.linear(3, 4, 5)
        checker(linear.forward, linear.backward, linear.arrays())
        with self.assertRaises((AssertionError, RuntimeError)):
            checker(linear.forward, times(linear.backward, 2), linear.arrays())

    def test_resolution(self):
        table = output_of("benchmarks.resolution", "--seeds", "0", "--only", "softplus")
        self.assertRegex(table, r"one element \| smooth \| 0 of [1-9]")

    @parameterized.expand([("ops", "rsqrt"), ("torch", "mse")])
    @needs("torch")
    def test_sweeps(self, kernels, name):
        printed = output_of("benchmarks.sweeps", kernels, "--dtypes", "float32", "--only", name)
        self.assertRegex(printed, r"float32: {'passed': 1}; median \d+ cases")

    def test_numpy_checkers(self):
        self.assert_tells_right_from_wrong(with_optest)
        self.assert_tells_right_from_wrong(PEERS["classic"])

    @parameterized.expand(["torch", "torch-fast"])
    @needs("torch")
    def test_pytorch(self, name):
        self.assert_tells_right_from_wrong(PEERS[name])

    @needs("jax")
    def test_jax(self):
        self.assert_tells_right_from_wrong(PEERS["jax"])

    @slow
    def test_a_record_shows_what_changed(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        before, after = Path(folder.name, "before"), Path(folder.name, "after")

        def status(*arguments):
            command = [sys.executable, "-m", "benchmarks.record", *arguments]
            return subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True).returncode

        self.assertEqual(status("write", before, "--sources=zoo", "--seeds=0", "--only=all_tied"), 0)
        text = before.read_text()
        for changed, due in (
            (text, [0, 0]),
            (text.replace('"calls": ', '"calls": 1', 1), [0, 1]),
            (text.replace('"passed"', '"failed"', 1), [1, 1]),
        ):
            after.write_text(changed)
            self.assertEqual([status("diff", before, after, *exact) for exact in ([], ["--exact"])], due)

    @slow
    def test_speed(self):
        table = output_of("benchmarks.speed", "--scale", "0.02", "--peers", "classic")
        self.assertIn("rms_norm", table)

    @slow
    def test_costs(self):
        self.assertRegex(
            output_of("benchmarks.costs", "--scale", "0.04"), r"one element wrong by 1% +\| failed"
        )

    @slow
    def test_verdicts(self):
        table = output_of("benchmarks.verdicts", "--seeds", "1", "--only", "softmax", "--peers", "classic")
        self.assertRegex(table, r"\| optest +\| 0 of [1-9]")

    @slow
    @needs("torch")
    def test_rules(self):
        table = output_of("benchmarks.rules", "--seeds", "1", "--only", "swiglu")
        for rule in ("optest.compare", "assert_close", "allclose", "twice"):
            self.assertRegex(table, rf"\| float32 \| {rule} +(\| 0 of [1-9] +){{4}}")

    @needs("torch")
    def test_shipped_kernels_are_as_labelled(self):
        import torch

        from benchmarks import labels
        from benchmarks.shipped_kernels import FAMILIES

        for family in FAMILIES:
            with self.subTest(family.name):
                dtypes = (torch.float32, torch.float16, torch.bfloat16)
                measured = {name for dtype in dtypes for name in labels.measurable_faults(family, dtype)}
                self.assertEqual(measured, set(family.wrong))
                args = family.arguments(torch.float16, seed=0)
                dout = labels.cotangent(family.reference, args)
                true = labels.truth(family.reference, args, dout)
                for name in family.right:
                    errors = labels.errors(labels.results(family.kernel(name), args, dout), true)
                    self.assertLess(errors.max(), 2 * torch.finfo(torch.float16).eps, name)

    @slow
    @needs("torch", "expecttest")
    def test_opinfo_compare(self):
        ops = ["tanh", "argmax", "empty_like"]
        table = output_of("benchmarks.opinfo_compare", "--dtypes", "float16", "--samples", "1", "--ops", *ops)
        self.assertIn("left out: 1 undefined result", table)
        for reference in ("itself", "float64"):
            self.assertRegex(table, rf"\| float16 \| {reference} +\| 2 +\| 2 \(100")
