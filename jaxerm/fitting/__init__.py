"""From a user's problem to a solution: checks, devices, transformations and warnings."""
