import subprocess
import sys
import unittest

from parameterized import parameterized

from optest.backends import device_of
from tests.support.markers import needs


class TestDeviceNames(unittest.TestCase):
    @parameterized.expand(
        [
            ("cpu", "cpu"),
            ("CPU:0", "cpu"),
            ("gpu", "cuda"),
            ("cuda:0", "cuda"),
            ("gpu:1", "cuda:1"),
            ("npu:0", "npu"),
            ("Place(gpu:2)", "cuda:2"),
            ("Place(intel_gpu:0)", "intel_gpu"),
        ]
    )
    def test_string(self, given, canonical):
        self.assertEqual(device_of(given), canonical)

    def test_same_device(self):
        self.assertEqual(device_of("gpu"), device_of("cuda:0"))
        self.assertEqual(len({*map(device_of, ["cpu", "cuda", "cuda:1"])}), 3)

    def test_what_is_no_device(self):
        with self.assertRaisesRegex(TypeError, "a place must be"):
            device_of(0.005)
        with self.assertRaisesRegex(ValueError, "'cuda 1'"):
            device_of("cuda 1")

    @needs("torch")
    def test_torch(self):
        import torch

        devices = [torch.device("cpu"), torch.device("cuda"), torch.device("cuda", 1)]
        self.assertEqual([device_of(device) for device in devices], ["cpu", "cuda", "cuda:1"])

    @needs("jax")
    def test_jax(self):
        import jax

        self.assertEqual(device_of(jax.devices("cpu")[0]), "cpu")

    @needs("paddle")
    def test_paddle(self):
        import paddle

        self.assertEqual(device_of(paddle.CPUPlace()), "cpu")
        self.assertEqual(device_of(paddle.to_tensor(1.0, place="cpu").place), "cpu")

    def test_no_framework_is_imported(self):
        code = "import sys, optest.backends; print(sorted({'torch', 'jax', 'paddle'} & set(sys.modules)))"
        self.assertEqual(subprocess.check_output([sys.executable, "-c", code], text=True).strip(), "[]")
