"""Quantities computed from fitted parameters or posterior draws."""
