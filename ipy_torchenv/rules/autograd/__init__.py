"""Graphs that are cut, overwritten or used up."""
