"""What several rules need to know."""
