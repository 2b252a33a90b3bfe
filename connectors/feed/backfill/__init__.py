"""Past events from a vendor's history: the warm-up at the first start, and the back-fill of each gap."""
