"""Benchmarks. Each figure is the median, over interleaved rounds in one process, of a ratio."""
