"""Turns events into steps: keeps the clock, closes bars, and decides each row's header.

All that depends on the order of events across instruments is settled here, on one core. What is
left for a back end is independent for each instrument.
"""
