"""The backbone, its padding-free forward pass and the saved model, without Ray or DeepSpeed."""
