"""Pictures of what a method looks at."""
