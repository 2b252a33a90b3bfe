"""Inputs, models and engines that several cases use."""
