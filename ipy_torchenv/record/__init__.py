"""What only running code shows. It is told of each op, and keeps plain facts."""
