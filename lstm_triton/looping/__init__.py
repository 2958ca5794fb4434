"""Running a user's cell over time, for `Recurrent`: in a Python loop, or traced and fused."""
