"""Compiled programs, their placement on devices, and the driver of many chains."""
