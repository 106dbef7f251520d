"""Data and verdicts do not depend on the order, the runner or the worker."""

import json
import os
import queue
import re
import subprocess
import sys
import tempfile
import threading
import unittest
from contextlib import ExitStack
from pathlib import Path

import optest
from tests.support.markers import slow

# Seconds after which a process is taken to hang.
PATIENCE = 180

SUITE = """
import json, os, random, warnings
from pathlib import Path

import numpy as np
from parameterized import parameterized

from optest import CheckError, OpTest, register_op
from optest.report.text import checksum

wrong = register_op("parallel_wrong", ["X"])(lambda x: np.tanh(x))
wrong.backward(lambda dout, out, x: dout * (1 - out))


class Recorded(OpTest):
    @classmethod
    def setUpClass(cls):
        cls.offset = np.random.uniform(-1, 1, 6)

    def setUp(self):
        self.inputs = {"X": np.random.uniform(-2, 2, (5, 6)) * random.uniform(1, 2) + self.offset}

    def record(self, check, *arguments):
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                result = check(*arguments)
            verdict = [result.status, repr(result)]
        except CheckError as error:
            verdict = ["failed", str(error).partition(" python -m ")[0]]  # the rest names the runner
        found = {"data": checksum(self.inputs), "verdict": verdict, "process": os.getpid()}
        Path(os.environ["RECORDS"], self.id()).write_text(json.dumps(found))


class TestRight(Recorded):
    @parameterized.expand(["float64", "float32", "float16", "bfloat16"])
    def test_softmax(self, dtype):
        self.op_type, self.dtype = "softmax", dtype
        self.record(self.check_grad, ["X"], "Out")

    def test_dropout(self):
        self.op_type = "dropout"
        self.record(self.check_grad, ["X"], "Out")

    def test_edges(self):
        self.op_type = "relu"
        self.record(self.check_edges, ["X"], "Out")


class TestOthers(Recorded):
    def test_weak(self):
        self.op_type = "tanh"
        self.record(self.check_output)

    def test_wrong(self):
        self.op_type = "parallel_wrong"
        self.record(self.check_grad, ["X"], "Out")
"""

REVERSED = """
import sys, unittest, test_suite
classes = unittest.defaultTestLoader.loadTestsFromModule(test_suite)
tests = [test for tests in classes for test in tests]
sys.exit(not unittest.TextTestRunner().run(unittest.TestSuite(reversed(tests))).wasSuccessful())
"""

PYTEST = ["-m", "pytest", "-q", "-p", "no:cacheprovider", "-p", "xdist.plugin", "-p", "optest.pytest_plugin"]


@slow
class TestSameEverywhere(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        folder = tempfile.TemporaryDirectory()
        cls.addClassCleanup(folder.cleanup)
        cls.folder = Path(folder.name).resolve()
        (cls.folder / "test_suite.py").write_text(SUITE)
        cls.serial, _ = cls.records("serial", "-m", "unittest")

    @classmethod
    def environment(cls, name, seed="7"):
        (cls.folder / name).mkdir(exist_ok=True)
        kept = {k: v for k, v in os.environ.items() if not k.startswith(("OPTEST_", "PYTEST_"))}
        return {
            **kept,
            "RECORDS": str(cls.folder / name),
            "OPTEST_SEED": seed,
            "PYTHONPATH": str(Path(optest.__file__).parents[1]),
            "PYTHONHASHSEED": "random",
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        }

    @classmethod
    def records(cls, name, *arguments, seed="7"):
        """Each test's data and verdict, and the processes that ran them."""
        done = subprocess.run(
            [sys.executable, *arguments],
            cwd=cls.folder,
            env=cls.environment(name, seed),
            capture_output=True,
            text=True,
            timeout=PATIENCE,
        )
        if done.returncode:
            raise AssertionError(done.stdout + done.stderr)
        found = {path.name: json.loads(path.read_text()) for path in (cls.folder / name).iterdir()}
        return found, {record.pop("process") for record in found.values()}

    def start_worker(self, stack):
        """A socket worker on a free loopback port, which ``stack`` ends. Gives its process and its port."""
        worker = subprocess.Popen(
            [sys.executable, "-u", "-m", "execnet.script.socketserver", "127.0.0.1:0"],
            cwd=self.folder,
            env=self.environment("sockets", seed=""),  # the option has to bring it
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        stack.enter_context(worker)
        lines = queue.Queue()
        reader = threading.Thread(target=lambda: [*map(lines.put, worker.stdout), lines.put("")], daemon=True)
        reader.start()
        stack.callback(reader.join, PATIENCE)
        stack.callback(worker.kill)
        said = ""
        while line := lines.get(timeout=PATIENCE):
            if address := re.search(r"\('127\.0\.0\.1', (\d+)\)", line):
                return worker.pid, address[1]
            said += line
        self.fail(f"the worker ended without listening: {said}")

    def test_suite_has_every_verdict_and_data_of_its_own_for_each_test(self):
        self.assertEqual({r["verdict"][0] for r in self.serial.values()}, {"passed", "weak", "failed"})
        self.assertEqual(len({record["data"] for record in self.serial.values()}), 8)

    def test_another_seed_gives_other_data(self):
        other, _ = self.records("other", "-m", "unittest", seed="8")
        self.assertEqual(other.keys(), self.serial.keys())
        self.assertFalse([name for name in other if other[name]["data"] == self.serial[name]["data"]])

    def test_reverse_order(self):
        self.assertEqual(self.records("reversed", "-c", REVERSED)[0], self.serial)

    def test_two_local_workers(self):
        found, processes = self.records("local", *PYTEST, "-n", "2")
        self.assertEqual(found, self.serial)
        self.assertEqual(len(processes), 2)

    def test_socket_workers(self):
        with ExitStack() as stack:
            ports = dict(self.start_worker(stack) for _ in range(2))
            places = [f"--tx=socket=127.0.0.1:{port}//chdir={self.folder}" for port in ports.values()]
            found, processes = self.records("sockets", *PYTEST, "--optest-seed=7", "--dist=load", *places)
        self.assertEqual(found, self.serial)
        self.assertEqual(processes, set(ports))
