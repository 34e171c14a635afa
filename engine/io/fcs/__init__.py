"""The FCS file format."""
