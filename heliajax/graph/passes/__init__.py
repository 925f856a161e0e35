"""Passes, which rewrite graphs and expressions."""
