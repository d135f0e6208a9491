"""Model export, and prediction with an exported model."""
