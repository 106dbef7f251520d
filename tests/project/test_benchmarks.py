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
    command = [sys.executable, "-m", *arguments, "--peers", "classic"]
    return subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True)


class TestBenchmarks(unittest.TestCase):
    def assert_tells_right_from_wrong(self, checker):
        linear = workloads.linear(3, 4, 5)
        checker(linear.forward, linear.backward, linear.arrays())
        with self.assertRaises((AssertionError, RuntimeError)):
            checker(linear.forward, times(linear.backward, 2), linear.arrays())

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
        self.assertIn("one element wrong", output_of("benchmarks.speed", "--scale", "0.02"))

    @slow
    def test_verdicts(self):
        table = output_of("benchmarks.verdicts", "--seeds", "1", "--only", "softmax")
        self.assertRegex(table, r"\| optest +\| 0 of [1-9]")
