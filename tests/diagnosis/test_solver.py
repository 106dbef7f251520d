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


def newton(a):
    root = 3 + 0 * a
    while a.min() > 0 and np.abs(root * root - a).max() > 1e-2:
        root = (root + a / root) / 2
    return root


def recursion(a, root=0):
    new = root + (a - root * root) / 4
    return new if a.min() <= 0 or np.abs(new - root).max() < 1e-3 else recursion(a, new)


def on_one_line(a):
    root = 0 * a
    for _ in range(10): root = root + (a - root * root) / 4  # noqa: E701  # fmt: skip
    return root


def series(x):
    total = term = 1 + 0 * x
    for k in range(1, 7):
        term = term * x / (4 * k)
        total = total + term
    return total


def discounted(x):
    total = 0.0
    for k, value in enumerate(x):
        total = total + 0.3**k * value
    return total


class TestSolverAdvice(Verdicts):
    @parameterized.expand([(root.__name__, root) for root in (newton, recursion, on_one_line)])
    def test_other_shapes_of_loop(self, _, root):
        backward = lambda g, y, a: g / (2 * y)
        self.gives("failed", root, np.linspace(0.7, 2, 6), backward=backward, saying="iterative solver")

    @parameterized.expand(
        [
            ("a_series", series, lambda g, y, x: g * y / 4),
            ("a_discounted_sum", discounted, lambda g, y, x: g * 0.3 ** np.arange(6)),
            ("a_solver_far_better_than_the_error", *equilibrium(1e-6)),
        ]
    )
    def test_a_loop_that_settles_is_not_to_blame(self, _, forward, backward):
        off = lambda g, y, x: backward(g, y, x) * (1 + 1e-2 * np.cos(7 * x + 1))
        status, error = verdict(gradcheck, forward, gaussian(6), backward=off)
        self.assertEqual(status, "failed")
        self.assertNotIn("iterative", str(error))

    @parameterized.expand([("loose", 6, 0.0), ("tight", 60, 0.01)])
    @needs("jax")
    def test_a_while_loop_of_jax(self, _, rounds, fault):
        import jax
        import jax.numpy as jnp

        def solve(x):
            step = lambda state: (state[0] + 1, jnp.tanh(state[1] / 2 + x))
            return jax.lax.while_loop(lambda state: state[0] < rounds, step, (0, 0 * x))[1]

        layer = jax.custom_vjp(solve)
        layer.defvjp(
            lambda x: (solve(x),) * 2,
            lambda z, g: (g * (1 - z * z) / (1 - (1 - z * z) / 2) * (1 + fault * jnp.cos(7 * z)),),
        )
        status, error = verdict(gradcheck, layer, jnp.linspace(-1.0, 2, 6))
        self.assertEqual((status, "iterative" in str(error)), ("failed", not fault))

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
