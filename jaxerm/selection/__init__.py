"""Choosing among models by how they do on rows that they were not fitted to."""
