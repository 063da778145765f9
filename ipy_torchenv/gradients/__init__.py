"""The tools that run a backward pass on request, or listen to the user's, and what they measure."""
