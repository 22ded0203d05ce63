"""Using a trained model. Nothing here imports Ray or DeepSpeed."""
