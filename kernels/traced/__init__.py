"""Running the formulas of a traced cell on the time loops. Its heads take the place of a layer's directions."""
