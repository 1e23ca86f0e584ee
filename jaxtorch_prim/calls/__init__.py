"""From a Python call to flat tensors and back: signatures, arguments, results and state."""
