"""flax.linen modules: layers, torsos, recurrent cores, heads, and one file per special network."""
