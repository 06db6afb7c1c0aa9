"""The stages of a run: warming up, drawing to a goal, and responding to trouble."""
