"""The model, the loss and the Trainer. Only this package imports torch."""
