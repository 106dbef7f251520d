"""What crosses to a device and back, on a CPU that is treated as one that shares no memory."""

from collections import Counter
from unittest import mock

from optest import compare
from optest.backends.adapter import adapter_for
from optest.backends.bridge import Bridge
from tests.backends.helpers import uniform
from tests.backends.test_gradcheck_torch import custom, tensor
from tests.support.cases import Case
from tests.support.markers import needs


@needs("torch")
class TestTransfers(Case):
    def setUp(self):
        super().setUp()
        import torch

        from tests.backends import test_gradcheck_torch

        test_gradcheck_torch.torch = torch
        self.counts, adapter = Counter(), type(adapter_for("torch"))
        is_block = lambda tensor, *_: tensor.dtype == torch.uint8
        self.patch(adapter, "shares_memory", lambda self, device: False)
        self.count("sent", torch.Tensor, "to", is_block)
        self.count("copied back", torch.Tensor, "copy_", is_block)
        self.count("fetched", adapter, "to_numpy", lambda *_: True)

    def patch(self, owner, name, new):
        patcher = mock.patch.object(owner, name, new)
        patcher.start()
        self.addCleanup(patcher.stop)

    def count(self, what, owner, name, is_transfer):
        original = getattr(owner, name)

        def counted(*args, **kwargs):
            self.counts[what] += is_transfer(*args)
            return original(*args, **kwargs)

        self.patch(owner, name, counted)

    def product(self):
        function = lambda tensors: {"out": tensors["x"] * tensors["w"]}
        return Bridge(adapter_for("torch"), function, "cpu", 0), {"x": uniform(6), "w": uniform(6, seed=1)}

    def test_forward(self):
        bridge, inputs = self.product()
        bridge.forward(inputs)
        self.assertEqual(self.counts, {"sent": 2, "fetched": 1})

    def test_backward(self):
        bridge, inputs = self.product()
        bridge.backward({"out": uniform(6)}, {"out": inputs["x"] * inputs["w"]}, inputs)
        self.assertEqual(self.counts, {"sent": 3, "fetched": 2})

    def test_compare(self):
        kernel = custom(lambda x: x * x, lambda dout, out, x: 2 * x * dout)
        self.assertEqual(compare(kernel, lambda x: x * x, tensor(8, 16, dtype="float32")).status, "passed")
        self.assertEqual(self.counts, {"sent": 14, "copied back": 7, "fetched": 15})

    def test_an_update_in_place_comes_back(self):
        arguments = tensor(8, 16, requires_grad=False), tensor(8, 16, seed=1, requires_grad=False)
        update = lambda factor: lambda x, g: (x.add_(factor * g), 2 * g)[1]
        self.assertEqual(compare(update(1), update(1), arguments, modes=[]).status, "passed")
        with self.fails(r"x \(updated\) is"):
            compare(update(1.01), update(1), arguments, modes=[])

    def test_an_overwritten_output_shows(self):
        def backward(dout, out, x):
            out.data.zero_()
            return 2 * x * dout

        with self.fails("backward modified its argument out"):
            compare(custom(lambda x: x * x, backward), lambda x: x * x, tensor(8, 16))
