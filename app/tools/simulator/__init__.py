"""A simulated market, and a server that speaks Polygon's protocol and has its faults."""
