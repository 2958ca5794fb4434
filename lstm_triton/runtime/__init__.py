"""The path of a call: `entry` takes it, `preparation` checks it, `routing` chooses a backend, `execution` runs it."""
