"""The resident time loops of a layer whose units several blocks share."""
