"""Race jaxerm against other solvers: see `python -m benchmarks --help`."""
