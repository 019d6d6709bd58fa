"""`--engine torch`: the bundle's ONNX graphs, replayed as CUDA graphs. Nothing else in `coldrank` imports torch."""
