"""All that only tables need: from a file to a trained, repaired model, and on to scored rows."""
