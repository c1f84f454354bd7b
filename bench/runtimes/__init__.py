"""How mod-mlir and each of its peers runs a model."""
