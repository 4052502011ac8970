"""Fetching, loading and running models."""
