"""Right and wrong backward kernels with known verdicts (model-labelled), for the tests and benchmarks."""

from tests.zoo import bends, contracts, formulas, hidden, kinks, noisy, scales
from tests.zoo.specimen import Specimen, trials

SPECIMENS = [
    s for module in (formulas, scales, kinks, noisy, bends, hidden, contracts) for s in module.SPECIMENS
]

__all__ = ["SPECIMENS", "Specimen", "trials"]
