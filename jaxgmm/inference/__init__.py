"""Algorithms, and the driver that runs many copies of one."""
