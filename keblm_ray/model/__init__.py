"""The backbone, its padding-free forward pass and the saved model. No Ray, no DeepSpeed."""
