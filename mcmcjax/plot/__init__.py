"""Pictures of scaling results."""
