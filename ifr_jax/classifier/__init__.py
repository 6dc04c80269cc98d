"""A classifier for a user's own images: fit, predict, save and explain."""
