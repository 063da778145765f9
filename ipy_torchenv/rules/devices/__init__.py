"""Tensors that meet on the wrong device or in the wrong dtype."""
