"""Short programs that use the layers. Run them from the checkout's root, as in `python -m examples.classifier`."""
