"""Joins the live objects, the run log, the recordings and the source into one history. What ran outranks the source."""
