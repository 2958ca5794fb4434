"""Time loops that read their weights anew at every step, for any width and any number of stages."""
