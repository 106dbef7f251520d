"""What every layer shares: precisions, ops, kernels and their runner, plans, results and errors."""
