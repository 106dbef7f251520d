"""The frameworks' generators are seeded for a test, and threads leave generators and modules as they were."""

import os
import random
import sys
import threading
import unittest
import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
from parameterized import parameterized

from optest import OpTest, gradcheck
from tests.support.cases import Project, problems, run_cases, square
from tests.support.markers import needs, slow

# Seconds after which a thread that waits for another gives up, so that a deadlock fails.
PATIENCE = 60
X = np.linspace(1, 2, 12).reshape(3, 4)


def states():
    return random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]


def case(test, **members):
    return type("Drawing", (OpTest,), {"test": test, **members})


def check(function=square):
    return gradcheck(function, X, backward=lambda dout, out, x: 2 * dout * out / x).status


class TestFrameworks(unittest.TestCase):
    def expect_seeded(self, draw, seed):
        def drawn():
            log = []
            note = lambda _: log.append(draw())
            result = run_cases(case(note, setUp=note, setUpClass=classmethod(note), tearDown=OpTest.fail))
            self.assertEqual((len(result.failures), len(set(log))), (1, 3))
            return log

        seed(1)
        first, after = drawn(), draw()
        seed(1)
        self.assertEqual(after, draw())
        self.assertEqual(first, drawn())
        with mock.patch.dict(os.environ, OPTEST_SEED="-123456789012"):
            self.assertFalse(set(first) & set(drawn()))

    @needs("torch")
    def test_torch(self):
        import torch

        with torch.random.fork_rng([]):
            self.expect_seeded(lambda: torch.rand(1).item(), torch.manual_seed)

    @needs("paddle")
    def test_paddle(self):
        import paddle

        self.addCleanup(paddle.set_rng_state, paddle.get_rng_state())
        self.expect_seeded(lambda: paddle.rand([1]).item(), paddle.seed)

    @needs("torch")
    def test_a_device_that_has_started(self):
        import torch

        generator = torch.Generator()
        device = mock.Mock(is_initialized=lambda: True, default_generators=(generator,))
        with mock.patch.object(torch, "cuda", device):
            self.expect_seeded(lambda: torch.rand(1, generator=generator).item(), generator.manual_seed)

    @needs("torch")
    def test_a_device_that_has_not_is_only_told_the_seed(self):
        import torch

        seeds = []
        device = mock.Mock(spec=[], is_initialized=lambda: False, manual_seed_all=seeds.append)
        with mock.patch.object(torch, "cuda", device):
            result = case(lambda test: test.assertEqual(seeds, [torch.initial_seed()]))("test").run()
        self.assertEqual(problems(result), [])
        self.assertEqual(seeds[1:], [torch.initial_seed()])

    @parameterized.expand([("blocked", None), ("mocked", mock.MagicMock())])
    def test_a_stand_in_is_left_alone(self, _, module):
        with mock.patch.dict(sys.modules, torch=module, paddle=module):
            self.assertEqual(problems(run_cases(case(lambda test: None))), [])
        self.assertFalse(getattr(module, "method_calls", None))


class TestThreads(unittest.TestCase):
    def setUp(self):
        self.addCleanup(sys.setswitchinterval, sys.getswitchinterval())
        sys.setswitchinterval(1e-5)

    def in_threads(self, action, count=8):
        with ThreadPoolExecutor(4) as pool:
            return list(pool.map(lambda _: action(), range(count)))

    def test_a_random_kernel(self):
        before = states(), list(warnings.filters)
        found = self.in_threads(lambda: check(lambda x: x * x * np.random.uniform(1, 2, x.shape)))
        self.assertEqual(found, ["passed"] * 8)
        self.assertEqual((states(), warnings.filters), before)

    @needs("torch")
    def test_a_shared_module(self):
        import torch

        module, x = torch.nn.Sequential(torch.nn.Linear(6, 5), torch.nn.Dropout(0.1)), torch.randn(9, 6)
        before, state = list(module.parameters()), torch.get_rng_state()
        self.assertEqual(self.in_threads(lambda: gradcheck(module, x).status), ["passed"] * 8)
        self.assertEqual(list(map(id, module.parameters())), list(map(id, before)))
        self.assertTrue(torch.equal(torch.get_rng_state(), state))

    @parameterized.expand(["012", "021", "102", "120", "201", "210"])
    def test_tests_that_overlap_and_end_in_the_order(self, order):
        before, begun, ends = states(), threading.Semaphore(0), [threading.Event() for _ in order]

        def wait(test):
            np.random.random()
            begun.release()
            test.end.wait(PATIENCE)

        threads = [threading.Thread(target=case(wait, end=end)("test").run) for end in ends]
        for thread in threads:
            thread.start()
            self.assertTrue(begun.acquire(timeout=PATIENCE))
        for at in map(int, order):
            ends[at].set()
            threads[at].join()
        self.assertEqual(states(), before)

    def test_a_test_and_its_fixtures_may_wait_for_a_check_in_another_thread(self):
        pool = ThreadPoolExecutor(1)
        self.addCleanup(pool.shutdown)
        waits = lambda _: self.assertEqual(pool.submit(check).result(PATIENCE), "passed")
        self.assertEqual(problems(run_cases(case(waits, setUp=waits, setUpClass=classmethod(waits)))), [])

    def test_a_kernel_may_make_a_check(self):
        inner = []
        self.assertEqual(check(lambda x: (inner or inner.append(check()), x * x)[1]), "passed")
        self.assertEqual(inner, ["passed"])

    @slow
    @unittest.skipUnless(hasattr(os, "fork"), "needs fork")
    def test_a_process_that_is_forked_during_another_threads_check(self):
        source = f"""
            import os, signal, threading
            import numpy as np
            from optest import gradcheck

            inside, done = threading.Event(), threading.Event()
            check = lambda f: gradcheck(f, np.ones(3), backward=lambda dout, out, x: 2 * dout)
            threading.Thread(target=check, args=[lambda x: (inside.set(), done.wait(), 2 * x)[2]]).start()
            inside.wait()
            if not os.fork():
                signal.alarm({PATIENCE})
                print(check(lambda x: 2 * x).status, flush=True)
                os._exit(0)
            os.wait()
            done.set()
        """
        self.assertIn("passed", Project(self, {"forks.py": source}).python("forks.py")[1])
