"""`compile`: record a call at the launch seam, optimise it, guard it and replay it."""
