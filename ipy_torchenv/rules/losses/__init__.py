"""What goes into a loss."""
