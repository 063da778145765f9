"""What keeps tensors and graphs alive."""
