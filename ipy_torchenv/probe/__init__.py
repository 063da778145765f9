"""Read-only looks at live objects, which come out as plain facts."""
