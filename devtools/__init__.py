"""Starts real servers on loopback, for developers, tests and benchmarks."""
