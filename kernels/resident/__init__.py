"""Time loops that keep W_hh in registers, in Gluon."""
