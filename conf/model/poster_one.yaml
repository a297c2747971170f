# The poster gives the depth of its networks, and no widths.
hidden: [64]
dropout: 0.0
