"""The networks. Each registers itself."""
