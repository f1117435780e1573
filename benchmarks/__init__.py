"""Benchmarks. Run each as a module from the checkout, as in `python -m benchmarks.cpu`."""
