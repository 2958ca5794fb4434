"""The layers of a stack side by side in one launch, each a few steps behind the one that feeds it."""
