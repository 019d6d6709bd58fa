"""Torch module -> ONNX graphs -> checks -> bundle."""
