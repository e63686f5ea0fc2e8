"""The algorithms. `choose` picks among them, and `loop` runs any of them."""
