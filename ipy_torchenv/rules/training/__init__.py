"""What optimizers hold, and what their steps are given."""
