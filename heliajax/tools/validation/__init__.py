"""Validation of a model on a data set: metrics, references, the verdict and the report."""
