"""Framework-independent analyses of a network's activations, gradients and predictions."""
