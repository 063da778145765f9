"""The kernel's side of the sidebar and the inline widget."""
