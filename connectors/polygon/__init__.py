"""Polygon (now Massive): its websocket protocol, its frames and its REST replies."""
