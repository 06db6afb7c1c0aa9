"""What the user gave, checked and made ready: the model and the starts."""
