"""Images and video, whatever the model: reading them, storing them, and naming them in text."""
