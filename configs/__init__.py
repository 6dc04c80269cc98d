"""The configs that `ifr evaluate --config=NAME` finds by name."""
