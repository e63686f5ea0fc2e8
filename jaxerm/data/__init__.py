"""How rows are stored. Solvers see only blocks, their products, and sums over blocks."""
