"""An iterative solver is told to tighten its stopping rule, and no other kernel is."""

import numpy as np
from parameterized import parameterized

from optest import gradcheck
from tests.support.cases import Verdicts, gaussian, verdict
from tests.support.markers import needs

ADVICE = r"iterative solver.*Tighten that first; if it must stay, pass max_relative_error=1e-\d\d"
W = 0.5 * gaussian(6, 6, seed=1) / 6**0.5
A = 4 * W @ W.T + 2 * np.eye(6)


def fixed_point(step, start, tolerance):
    z = start
    while np.abs((new := step(z)) - z).max() > tolerance * np.abs(new).max():
        z = new
    return new


def equilibrium(tolerance):
    """z = tanh(W z + x), with the gradient of the implicit function."""
    forward = lambda x: fixed_point(lambda z: np.tanh(W @ z + x), 0 * x, tolerance)
    backward = lambda g, z, x: (1 - z * z) * np.linalg.solve(np.eye(6) - W.T * (1 - z * z), g)
    return forward, backward


def adjoint_by_iteration(tolerance):
    jacobi = lambda b: fixed_point(lambda u: u + (b - A @ u) / np.diag(A), 0 * b, tolerance)
    return lambda b: np.linalg.solve(A, b), lambda g, y, b: jacobi(g)


def running_sum(x):
    total = 0.0
    for value in x:
        total = total + np.sin(value)
    return total


class TestSolverAdvice(Verdicts):
    @parameterized.expand([("forward", equilibrium), ("backward", adjoint_by_iteration)])
    def test_a_loose_stopping_rule(self, _, solver):
        forward, backward = solver(1e-3)
        self.gives("failed", forward, gaussian(6), backward=backward, saying=ADVICE)
        forward, backward = solver(1e-14)
        self.gives("passed", forward, gaussian(6), backward=backward)

    @parameterized.expand(
        [
            ("no_loop", np.sin, lambda g, y, x: g * np.cos(x)),
            ("a_loop_that_converges_to_nothing", running_sum, lambda g, y, x: g * np.cos(x)),
            ("a_solver_that_has_converged", *equilibrium(1e-14)),
        ]
    )
    def test_a_small_error_elsewhere(self, _, forward, backward):
        slightly_off = lambda g, y, x: backward(g, y, x) * (1 + 3e-5 * np.cos(7 * x + 1))
        status, error = verdict(gradcheck, forward, gaussian(6), backward=slightly_off)
        self.assertEqual(status, "failed")
        self.assertNotIn("iterative", str(error))

    @needs("torch")
    def test_in_torch(self):
        import torch

        w = torch.tensor(W)

        def layer(x):
            with torch.no_grad():
                z = torch.zeros_like(x)
                for _ in range(8):
                    z = torch.tanh(w @ z + x)
                slope = torch.diag(1 - z * z)
                jacobian = torch.linalg.solve(torch.eye(6) - slope @ w, slope)
            return z + jacobian @ (x - x.detach())

        self.gives("failed", layer, torch.tensor(gaussian(6)), saying=ADVICE)
