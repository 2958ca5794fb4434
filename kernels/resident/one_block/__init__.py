"""The time loops of a layer that one block holds: up to 128 units, 16 for each warp, with one barrier a step."""
