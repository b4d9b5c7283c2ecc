"""Measures this machine's limits, our loads and other loaders'. No load imports it."""
