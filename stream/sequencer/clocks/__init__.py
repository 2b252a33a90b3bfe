"""Bars on other clocks: those that a trade closes, and those of intervals without a trade.

The sequencer calls these kernels by address, so a program without such bars never compiles or runs them.
"""
