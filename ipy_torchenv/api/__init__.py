"""The public functions, which the magics call and scripts can too."""
