"""The models that the commands run: pretrained ones, and published shapes with random weights."""
