"""Runs methods as coroutines over any backend, and applies the budget rule. It uses no tensors."""
