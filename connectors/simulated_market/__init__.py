"""A seeded, simulated market, as events or as Polygon's frames."""
