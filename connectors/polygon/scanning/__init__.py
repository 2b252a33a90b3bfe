"""The compiled reader of Polygon's frames."""
