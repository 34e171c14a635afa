"""Labels for cells that have no gates: by clustering, or from a marker table."""
