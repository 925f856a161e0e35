"""Frontends, which build graphs and expressions from JAX functions and from float `.tflite` graphs."""
