"""An answer for every row: asked under each variant, pooled, and ranked by doubt."""
