"""What is on the device, who holds it, and the one way in which tensors leave it and return."""
