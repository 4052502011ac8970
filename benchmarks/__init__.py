"""Benchmarks: each stage beside its peer, and what the fast paths cost in accuracy."""
