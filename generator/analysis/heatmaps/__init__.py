"""Attribution methods (CAMs, occlusion, input gradients) and their faithfulness metrics."""
