"""What the PyTorch and Keras adapters share. It knows no framework's models or tensors."""
