"""The native engine: the pair stage in the scoring core, and the other two stages on ONNX Runtime."""
