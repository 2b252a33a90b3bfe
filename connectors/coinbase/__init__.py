"""Coinbase's public feeds."""
