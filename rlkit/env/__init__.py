"""Private. What an env author subclasses. Nothing here runs an episode."""
